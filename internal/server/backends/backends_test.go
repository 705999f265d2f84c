package backends

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/endpoints/request"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// These tests hold still the races that the tests with real replicas, in test/e2e/mixedversion, cannot.

var errNotFound = apierrors.NewNotFound(v1alpha1.Resource("lbbindings"), "db")

type storedBinding struct{ err error }

func (s storedBinding) Get(context.Context, string, *metav1.GetOptions) (runtime.Object, error) {
	return nil, s.err
}

func TestOnlyABindingThatEtcdLacksIsNotFound(t *testing.T) {
	retry := func(err error) bool {
		_, ok := apierrors.SuggestsClientDelay(err)
		return ok && apierrors.IsServiceUnavailable(err)
	}
	starting := apierrors.NewServiceUnavailable("starting")
	for name, test := range map[string]struct {
		// The controller fails with behind until lag has passed.
		behind, stored error
		lag            time.Duration
		want           func(error) bool
	}{
		"it does not exist":            {errNotFound, errNotFound, time.Hour, apierrors.IsNotFound},
		"it was created a moment ago":  {errNotFound, nil, catchUpTimeout / 2, func(err error) bool { return err == nil }},
		"the controller is far behind": {errNotFound, nil, time.Hour, retry},
		"the term has just begun":      {starting, nil, time.Hour, retry},
		"etcd is down":                 {errNotFound, apierrors.NewInternalError(errors.New("down")), time.Hour, apierrors.IsInternalError},
	} {
		synctest.Test(t, func(t *testing.T) {
			storage, start := Storage{Local: &Local{}, Bindings: storedBinding{test.stored}}, time.Now()
			storage.Local.Lead(t.Context(), func(context.Context, string, string) (*v1alpha1.LBBindingBackends, error) {
				if time.Since(start) < test.lag {
					return nil, test.behind
				}
				return &v1alpha1.LBBindingBackends{}, nil
			}, func() bool { return true })
			if _, err := storage.Get(t.Context(), "db", nil); !test.want(err) {
				t.Errorf("%s: got %v", name, err)
			}
		})
	}
}

func get(handler http.Handler) *httptest.ResponseRecorder {
	ctx := request.WithRequestInfo(context.Background(), &request.RequestInfo{
		IsResourceRequest: true, Verb: "get", APIGroup: v1alpha1.GroupName, APIVersion: "v1alpha1", Resource: "lbbindings", Subresource: Subresource, Name: "db",
	})
	response := httptest.NewRecorder()
	handler.ServeHTTP(response, httptest.NewRequestWithContext(ctx, http.MethodGet, "/", nil))
	return response
}

func TestReplicasThatTakeEachOtherForTheLeaderDoNotLoop(t *testing.T) {
	replicas, hops := map[string]http.Handler{}, 0
	for self, other := range map[string]string{"a": "b", "b": "a"} {
		router := &Router{
			Local: &Local{}, Address: self,
			LeaderAddress: func(context.Context) (string, error) { return other, nil },
			Forward: func(w http.ResponseWriter, req *http.Request, _, address string) {
				if _, ok := req.Context().Deadline(); !ok {
					t.Error("the request has no deadline")
				}
				if hops++; hops == 1 {
					replicas[address].ServeHTTP(w, req)
				}
			},
		}
		// Its term has run out, as that of a leader that was frozen has.
		router.Local.Lead(t.Context(), func(context.Context, string, string) (*v1alpha1.LBBindingBackends, error) { return nil, nil }, func() bool { return false })
		replicas[self] = router.WrapHandler(http.NotFoundHandler())
	}
	if response := get(replicas["a"]); hops != 1 || response.Code != http.StatusServiceUnavailable || response.Header().Get("Retry-After") == "" {
		t.Errorf("after %d hops, got %d with %v", hops, response.Code, response.Header())
	}
}

func TestRequestsShareALookupOfTheLeader(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		lookups := 0
		handler := (&Router{Local: &Local{}, LeaderAddress: func(context.Context) (string, error) {
			lookups++
			return "", errors.New("no replica leads")
		}}).WrapHandler(http.NotFoundHandler())
		for range 20 {
			if response := get(handler); response.Code != http.StatusServiceUnavailable || response.Header().Get("Retry-After") == "" {
				t.Fatalf("got %d with %v", response.Code, response.Header())
			}
			time.Sleep(lookupTTL / 10)
		}
		if lookups != 2 {
			t.Errorf("got %d lookups, want 2", lookups)
		}
	})
}
