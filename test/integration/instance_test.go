package integration

import (
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

func TestKeepBackendsDropsAnInstanceThatIsGone(t *testing.T) {
	t.Parallel()
	for name, expiresFirst := range map[string]bool{"while its lease lasts": false, "while it is being kept": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := shared.newNamespace(t)
			s.addPeer("a", leased(2))
			stop := s.keepRenewing("a")
			s.addBinding("web")
			eventually(t, s.bindingIs("web", "Ready", "True/Ready"))
			if expiresFirst {
				stop()
				eventually(t, s.bindingIs("web", "Degraded", "True/LivenessLost"))
			}

			_, err := s.peers().Patch(t.Context(), "a", types.MergePatchType, []byte(`{"status":{"instance":{"gone":true}}}`), metav1.PatchOptions{}, "status")
			must(t, err)
			eventually(t, s.sendsTo("web", ""))
			eventually(t, s.bindingIs("web", "Ready", "False/NoReadyBackends"))
			must(t, s.bindingIs("web", "Degraded", "")())
		})
	}
}
