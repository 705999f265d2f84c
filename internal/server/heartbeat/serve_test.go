package heartbeat

import (
	"context"
	"net/http"
	"net/http/httptest"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/registry/rest"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

type stalledStorage struct{ rest.NamedCreater }

func (stalledStorage) Create(ctx context.Context, _ string, _ runtime.Object, _ rest.ValidateObjectFunc, _ *metav1.CreateOptions) (runtime.Object, error) {
	<-ctx.Done()
	return nil, ctx.Err()
}

func TestAHeartbeatThatRunsOutOfTimeIsATimeout(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 0)
	defer cancel()
	info := &request.RequestInfo{
		APIGroup: v1alpha1.GroupName, APIVersion: v1alpha1.SchemeGroupVersion.Version,
		Namespace: "default", Name: "a", Parts: []string{"peerendpoints", "a", "lease"},
	}
	recorder := httptest.NewRecorder()
	served := serveFrom(stalledStorage{})(recorder, httptest.NewRequestWithContext(ctx, http.MethodPost, "/", nil), info, []byte(`{"spec": {"holder": "a"}}`))
	if !served || recorder.Code != http.StatusGatewayTimeout {
		t.Errorf("served: %v, with %d %s", served, recorder.Code, recorder.Body)
	}
}
