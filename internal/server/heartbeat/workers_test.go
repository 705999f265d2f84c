package heartbeat

import (
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func TestWorkersNeverQueueRelayPanicsAndEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		handler := withWorkers(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
			if time.Sleep(time.Second); req.URL.RawQuery == "abort" {
				panic(http.ErrAbortHandler)
			}
			w.WriteHeader(http.StatusCreated)
		}))
		serve := func(target string) (code int, cause any) {
			defer func() { cause = recover() }()
			recorder := httptest.NewRecorder()
			handler.ServeHTTP(recorder, httptest.NewRequest(http.MethodPost, target, nil))
			return recorder.Code, nil
		}
		if _, cause := serve("/db-1/lease?abort"); cause != http.ErrAbortHandler { //nolint:errorlint // net/http compares it the same way.
			t.Errorf("the caller saw the panic %v", cause)
		}
		start := time.Now()
		var group sync.WaitGroup
		for range 10 {
			group.Go(func() {
				if code, cause := serve("/db-1/lease"); code != http.StatusCreated {
					t.Errorf("got %d, panic %v", code, cause)
				}
			})
		}
		group.Wait()
		if took := time.Since(start); took != time.Second {
			t.Errorf("ten heartbeats of a second each took %v on the fake clock", took)
		}
		// synctest fails the test if a worker outlives this.
		time.Sleep(2 * workerIdleTime)
	})
}
