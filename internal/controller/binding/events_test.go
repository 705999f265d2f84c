package binding

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/textlogger"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func TestAServicesBindingLogsItsEventsAndStoresNone(t *testing.T) {
	for _, origin := range []*v1alpha1.ServiceOrigin{nil, {Name: "web"}} {
		var log strings.Builder
		ctx := klog.NewContext(t.Context(), textlogger.NewLogger(textlogger.NewConfig(textlogger.Output(&log))))
		recorder, binding := record.NewFakeRecorder(2), newBinding("web")
		binding.Spec.Service = origin
		c := &Controller{config: Config{Events: recorder}}
		c.recordEvents(ctx, binding, event{corev1.EventTypeWarning, v1alpha1.ReasonProviderError, "away"})
		// The real recorder logs what it is given, so only one of the two may get the event.
		if logged, stored := strings.Count(log.String(), `reason="ProviderError"`), len(recorder.Events); logged+stored != 1 || (stored == 1) != (origin == nil) {
			t.Errorf("with the origin %v, %d events were recorded, and this was logged: %s", origin, stored, &log)
		}
	}
}
