package overload

import (
	"crypto/tls"
	"crypto/x509"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/apiserver/pkg/authorization/authorizerfactory"
)

// newChain returns a function that sends a request to api, and returns the status and how long that took.
func newChain(t *testing.T, api http.HandlerFunc) func(caller, method string) (int, time.Duration) {
	shares := newShares()
	authorize, limited := shares.NoteCallers(authorizerfactory.NewAlwaysAllowAuthorizer()), shares.LimitRequests(api)
	chain := shares.DelayErrors(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		_, _, _ = authorize(req.Context(), authorizer.AttributesRecord{User: callerOf(req.Context())})
		if req.Method == http.MethodDelete {
			w.WriteHeader(http.StatusForbidden)
			return
		}
		limited.ServeHTTP(w, req)
	}))
	return func(caller, method string) (int, time.Duration) {
		req := httptest.NewRequestWithContext(as(t, caller), method, "/", nil)
		req.TLS = &tls.ConnectionState{PeerCertificates: []*x509.Certificate{{}}}
		recorder, began := httptest.NewRecorder(), time.Now()
		chain.ServeHTTP(recorder, req)
		return recorder.Code, time.Since(began)
	}
}

func TestAPeerThatKeepsBeingRefusedIsAnsweredSlowly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		send := newChain(t, func(http.ResponseWriter, *http.Request) {})
		for _, step := range []struct {
			times          int
			caller, method string
			code           int
			delay          time.Duration
		}{
			{allowances[useUpdate].burst, "peer", http.MethodPatch, http.StatusOK, 0},
			{allowances[useError].burst, "peer", http.MethodPatch, http.StatusTooManyRequests, 0},
			{1, "peer", http.MethodGet, http.StatusOK, 0},
			{1, "peer", http.MethodPatch, http.StatusTooManyRequests, errorDelay},
			{allowances[useError].burst, "peer-other", http.MethodDelete, http.StatusForbidden, 0},
			{1, "peer-other", http.MethodDelete, http.StatusForbidden, errorDelay},
			{1000, "admin", http.MethodPatch, http.StatusOK, 0},
			{1000, "admin", http.MethodDelete, http.StatusForbidden, 0},
		} {
			for range step.times {
				if code, delay := send(step.caller, step.method); code != step.code || delay != step.delay {
					t.Fatalf("%+v: got %d after %v", step, code, delay)
				}
			}
		}
	})
}

func TestAPeerHasFewRequestsInProgress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		send := newChain(t, func(http.ResponseWriter, *http.Request) { time.Sleep(time.Minute) })
		for range maxRequestsOfAPeer {
			go send("peer", http.MethodGet)
		}
		synctest.Wait()
		if code, _ := send("peer", http.MethodGet); code != http.StatusTooManyRequests {
			t.Errorf("one too many: got %d", code)
		}
		time.Sleep(time.Minute)
		synctest.Wait()
		if code, _ := send("peer", http.MethodGet); code != http.StatusOK {
			t.Errorf("after the others have ended: got %d", code)
		}
	})
}
