package integration

import (
	"fmt"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
)

func TestAddressesOutlastTheReplacementOfTheOnlyHost(t *testing.T) {
	e := newPoolSite(t, ipA+"-"+ipC)
	dir, port := t.TempDir(), e.freePort()
	stop := e.runHostIn(dir)
	e.bindAt("web", port)
	eventually(t, e.isAt("web", ipA))
	stop()
	must(t, e.server.client.PeeringV1alpha1().PeerEndpoints(options.SystemNamespace).Delete(t.Context(), "lb", metav1.DeleteOptions{}))
	eventually(t, e.bindingIs("web", "Ready", "False/NoHosts"))
	e.runHostIn(dir)

	// A new binding waits until the old ones have had their head start. A new peer then makes web plan again.
	other := e.otherNamespace()
	other.bindAt("newer", port)
	eventually(t, other.isAt("newer", ipB))
	e.addPeer("b")
	eventually(t, func() error {
		if counts := e.binding("web").Status.Backends; counts.Total != 2 {
			return fmt.Errorf("the backends are %+v", counts)
		}
		return nil
	})
	must(t, e.isAt("web", ipA)())
}

func TestABindingThatStopsNamingABusyAddressGetsAnother(t *testing.T) {
	e := newPoolSite(t, ipA+"-"+ipC)
	e.runHost()
	port := e.freePort()
	e.bindAt("first", port, ipA)
	eventually(t, e.isAt("first", ipA))
	e.bindAt("second", port, ipA)
	eventually(t, e.bindingIs("second", "Accepted", "False/Conflict"))
	e.patchBinding("second", `{"spec": {"addresses": null}}`)
	eventually(t, e.isAt("second", ipB))
}

func TestARestoredBindingWithARefusedEditTakesNobodysAddress(t *testing.T) {
	e := newPoolSite(t, ipA+"-"+ipD)
	e.setAllow(`{"ports": ["1024-65535"]}`)
	other, stateDir, port, controlPort := e.otherNamespace(), t.TempDir(), e.freePort(), e.freePort()
	stopHost := e.runHostAt(stateDir, controlPort)
	e.bindAt("older", e.freePort())
	eventually(t, e.isAt("older", ipA))
	e.patchBinding("older", `{"spec": {"ports": [{"port": 80}]}}`)
	eventually(t, e.bindingIs("older", "Accepted", "False/NotAllowed"))
	restore := e.saveBindings()
	e.deleteBinding("older")
	eventually(t, e.bindingGone("older"))
	other.bindAt("newer", port)
	eventually(t, other.isAt("newer", ipA))

	stopHost()
	restore()
	e.server.restart(t)
	e.runHostAt(stateDir, controlPort)
	eventually(t, e.bindingIs("older", "Ready", "False/Conflict", ipA))
	other.bindAt("newer", port)
	eventually(t, other.isAt("newer", ipA))
	e.patchBinding("older", fmt.Sprintf(`{"spec": {"ports": [{"port": %d}]}}`, port))
	eventually(t, e.isAt("older", ipB))
}
