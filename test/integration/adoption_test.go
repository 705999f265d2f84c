package integration

import (
	"context"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// stopAfterFirstEnsure creates a binding, and stops the server once the balancer
// exists but before the provider has answered.
func (s *testNamespace) stopAfterFirstEnsure(binding string, meanwhile func()) {
	made := make(chan struct{}, 1)
	s.server.cloud.inject(s.key(binding), fault{after: true, do: func(ctx context.Context, verb string) error {
		if verb != "ensure" {
			return nil
		}
		select {
		case made <- struct{}{}:
		default:
		}
		<-ctx.Done()
		return ctx.Err()
	}})
	s.addBinding(binding)
	eventually(s.T, func() error {
		if len(made) == 0 {
			return context.DeadlineExceeded
		}
		return nil
	})
	meanwhile()
	must(s.T, s.server.stop())
	s.server.cloud.inject(s.key(binding), fault{})
}

func TestANewLeaderDoesNotAdoptTheBindingsOwnBalancer(t *testing.T) {
	t.Parallel()
	for name, hadPeer := range map[string]bool{"made empty": false, "made with a peer that then left": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newServer(t, nil).newNamespace(t)
			if hadPeer {
				s.addPeer("a")
				s.addBinding("witness")
				eventually(t, s.sendsTo("witness", "a"))
			}
			s.stopAfterFirstEnsure("web", func() {
				if hadPeer {
					must(t, s.peers().Delete(t.Context(), "a", metav1.DeleteOptions{}))
				}
			})
			must(t, s.server.start())
			eventually(t, s.bindingIs("web", v1alpha1.ConditionProgrammed, "True/Programmed"))
			must(t, s.bindingIs("web", v1alpha1.ConditionDegraded, "")())
			must(t, s.sendsTo("web", "")())
		})
	}
}
