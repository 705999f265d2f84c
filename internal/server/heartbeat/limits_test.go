package heartbeat

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apiserver/pkg/endpoints/request"
)

func TestHeartbeatsPastALimitAreRefusedAndOthersTimeOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hang := func(_ http.ResponseWriter, req *http.Request, _ *request.RequestInfo, body []byte) bool {
			if string(body) == "hang" {
				<-req.Context().Done()
			}
			return true
		}
		handler := withLimits(http.NotFoundHandler(), hang)
		send := func(body string) *httptest.ResponseRecorder {
			ctx := request.WithRequestInfo(t.Context(), &request.RequestInfo{IsResourceRequest: true, Verb: "create", Resource: "peerendpoints", Subresource: "lease"})
			recorder := httptest.NewRecorder()
			handler.ServeHTTP(recorder, httptest.NewRequestWithContext(ctx, http.MethodPost, "/", strings.NewReader(body)))
			return recorder
		}
		for size, want := range map[int]int{maxHeartbeatBytes: http.StatusOK, maxHeartbeatBytes + 1: http.StatusRequestEntityTooLarge} {
			if got := send(strings.Repeat(" ", size)).Code; got != want {
				t.Errorf("%d bytes: got %d, want %d", size, got, want)
			}
		}
		for range maxHeartbeatsInFlight {
			go send("hang")
		}
		synctest.Wait()
		if got := send(""); got.Code != http.StatusTooManyRequests || got.Header().Get("Retry-After") != "1" {
			t.Errorf("with every slot taken: got %d %v", got.Code, got.Header())
		}
		time.Sleep(heartbeatTimeout)
		synctest.Wait()
		if got := send("").Code; got != http.StatusOK {
			t.Errorf("after the others timed out: got %d", got)
		}
	})
}
