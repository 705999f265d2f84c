package integration

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// These tests set no spec.announce, so their host only binds the pool's addresses, and nothing is sent to those.
// test/e2e/address has the traffic.

// newPoolSite has the provider edge with a pool, and a peer. Start its host with runHost.
func newPoolSite(t *testing.T, entries ...string) edgeSite {
	t.Parallel()
	e := edgeSite{newServer(t, nil).newNamespace(t)}
	e.create(v1alpha1.LBProviderSpec{Addresses: entries})
	e.addPeer("a")
	return e
}

func (e edgeSite) otherNamespace() edgeSite {
	other := edgeSite{e.server.newNamespace(e.T)}
	other.addPeer("a")
	return other
}

func (e edgeSite) bindAt(name string, port int32, addresses ...string) {
	e.Helper()
	e.addBinding(name, func(spec *v1alpha1.LBBindingSpec) {
		spec.Provider, spec.Ports[0].Port, spec.Addresses = "edge", port, addresses
	})
}

func poolPatch(entries ...string) string {
	return `{"spec": {"addresses": ["` + strings.Join(entries, `", "`) + `"]}}`
}

func (e edgeSite) setPool(entries ...string) error {
	_, err := e.providers().Patch(e.Context(), "edge", types.MergePatchType, []byte(poolPatch(entries...)), metav1.PatchOptions{})
	return err
}

// isAt checks that a binding is Ready, has these addresses of the pool, and listens on no others.
func (e edgeSite) isAt(name string, want ...string) func() error {
	return func() error {
		status := e.binding(name).Status
		var ingress []string
		for _, in := range status.Ingress {
			ingress = append(ingress, in.IP)
		}
		if !slices.Equal(status.Addresses, want) || !slices.Equal(ingress, want) {
			return fmt.Errorf("%s has the addresses %v and the ingress %v, want %v: %+v", name, status.Addresses, ingress, want, status.Conditions)
		}
		return e.bindingIs(name, "Ready", "True/Ready")()
	}
}

// poolIs takes "FREE/TOTAL" and the addresses in use.
func (e edgeSite) poolIs(want ...string) func() error {
	return func() error {
		var got []string
		if pool := e.get().Status.Pool; pool != nil {
			got = append(got, fmt.Sprint(pool.Free, "/", pool.Total))
			for _, address := range pool.Addresses {
				got = append(got, address.IP+address.Reason)
			}
		}
		if !slices.Equal(got, want) {
			return fmt.Errorf("the pool is %v, want %v", got, want)
		}
		return nil
	}
}

const ipA, ipB, ipC, ipD = "203.0.113.11", "203.0.113.12", "203.0.113.13", "203.0.113.14"

func TestBindingsOnOnePortGetAnAddressEachAndWaitForAFreeOne(t *testing.T) {
	e := newPoolSite(t, ipA+"-"+ipB)
	e.runHost()
	port := e.freePort()
	e.bindAt("first", port)
	eventually(t, e.isAt("first", ipA))
	e.bindAt("second", port)
	eventually(t, e.isAt("second", ipB))
	eventually(t, e.poolIs("0/2", ipA, ipB))

	c := e.server.warnedClient(t, runtime.ContentTypeJSON)
	c.tryBinding(e.name, "edge", nil)
	c.wantWarning("has no free address")
	e.bindAt("third", port)
	eventually(t, e.bindingIs("third", "Ready", "False/PoolExhausted", "no free IPv4 address"))
	eventually(t, e.providerIs("edge", "Degraded", "True/PoolExhausted", "1 of the bindings"))
	if text := fmt.Sprint(e.get()); strings.Contains(text, e.name) {
		t.Errorf("the provider names the tenant: %s", text)
	}
	e.deleteBinding("first")
	eventually(t, e.isAt("third", ipA))

	e.bindAt("fourth", port)
	eventually(t, e.bindingIs("fourth", "Accepted", "False/PoolExhausted"))
	must(t, e.setPool(ipA+"-"+ipD))
	eventually(t, e.isAt("fourth", ipC))
	eventually(t, e.poolIs("1/4", ipA, ipB, ipC))
	eventually(t, e.providerIs("edge", "Degraded", ""))

	must(t, e.setPool(ipA+"-"+ipD, "2001:db8::11-2001:db8::12"))
	e.deleteBinding("third")
	e.deleteBinding("fourth")
	eventually(t, func() error {
		if status := e.binding("second").Status; len(status.Addresses) != 2 || status.Addresses[0] != ipB || len(status.Ingress) != 2 {
			return fmt.Errorf("with IPv6 in the pool, the status is %+v", status)
		}
		return nil
	})
}

func TestOnlyOneNamespaceSharesAnAddress(t *testing.T) {
	e := newPoolSite(t, ipA+"-"+ipC, "198.51.100.0/30")
	e.runHost()
	other, c := e.otherNamespace(), e.server.warnedClient(t, runtime.ContentTypeJSON)
	e.bindAt("web", e.freePort(), ipB)
	e.bindAt("ssh", e.freePort(), ipB)
	eventually(t, e.isAt("web", ipB))
	eventually(t, e.isAt("ssh", ipB))

	c.tryBinding(e.name, "edge", func(spec *v1alpha1.LBBindingSpec) { spec.Addresses = []string{ipB} })
	c.wantWarning("")
	c.tryBinding(other.name, "edge", func(spec *v1alpha1.LBBindingSpec) { spec.Addresses = []string{ipB} })
	c.wantWarning(ipB + " is in use by another namespace")
	other.bindAt("web", e.freePort(), ipB)
	eventually(t, other.bindingIs("web", "Accepted", "False/Conflict", "another namespace"))
	other.bindAt("broadcast", e.freePort(), "198.51.100.3")
	eventually(t, other.bindingIs("broadcast", "Accepted", "False/NotAllowed", "broadcast address of 198.51.100.0/30"))
	other.bindAt("outside", e.freePort(), ipD)
	eventually(t, other.bindingIs("outside", "Accepted", "False/NotAllowed", "operator has not allowed"))

	e.deleteBinding("web")
	eventually(t, e.bindingGone("web"))
	consistently(t, 300*time.Millisecond, other.bindingIs("web", "Accepted", "False/Conflict"))
	e.patchBinding("ssh", `{"spec": {"addresses": ["`+ipA+`"]}}`)
	eventually(t, e.isAt("ssh", ipA))
	eventually(t, other.isAt("web", ipB))
}

func TestABalancerKeepsItsAddressWhileAnEditIsRefusedAndUnderANewLeader(t *testing.T) {
	e := newPoolSite(t, ipA+"-"+ipC)
	e.runHost()
	port := e.freePort()
	e.bindAt("web", port)
	eventually(t, e.isAt("web", ipA))
	e.bindAt("rival", port)
	eventually(t, e.isAt("rival", ipB))

	// The pool lets it share the address, and the host refuses it the port.
	e.patchBinding("web", `{"spec": {"addresses": ["`+ipB+`"]}}`)
	eventually(t, e.bindingIs("web", "Accepted", "False/Conflict"))
	for i := range 2 {
		e.addPeer(fmt.Sprint("more-", i))
		eventually(t, func() error {
			status := e.binding("web").Status
			if int(status.Backends.Ready) != i+2 || len(status.Ingress) != 1 || status.Ingress[0].IP != ipA || !slices.Equal(status.Addresses, []string{ipA, ipB}) {
				return fmt.Errorf("the status is %+v, with the backends %+v", status, status.Backends)
			}
			return nil
		})
		e.server.restart(t)
	}
	e.bindAt("late", port)
	eventually(t, e.isAt("late", ipC))
	must(t, e.isAt("rival", ipB)())
	e.deleteBinding("rival")
	eventually(t, e.isAt("web", ipB))
	eventually(t, e.poolIs("1/3", ipB, ipC))
}

func TestARetainedBalancerKeepsItsAddress(t *testing.T) {
	e := newPoolSite(t, ipA+"-"+ipD)
	e.runHost()
	port := e.freePort()
	e.bindAt("kept", port)
	eventually(t, e.isAt("kept", ipA))
	e.patchBinding("kept", `{"spec": {"deletionPolicy": "Retain"}}`)
	e.deleteBinding("kept")
	eventually(t, e.bindingGone("kept"))
	e.bindAt("next", port)
	eventually(t, e.isAt("next", ipB))

	e.server.restart(t)
	e.bindAt("later", port)
	eventually(t, e.isAt("later", ipC))
	eventually(t, e.poolIs("1/4", ipA, ipB, ipC))
	wantError(t, e.setPool(ipB+"-"+ipD), apierrors.IsInvalid, ipA, "retained")

	e.bindAt("kept", port)
	eventually(t, e.isAt("kept", ipA))
	e.deleteBinding("kept")
	eventually(t, func() error { return e.setPool(ipB + "-" + ipD) })
}

// saveBindings returns a function that puts the stored bindings back as they are now.
func (e edgeSite) saveBindings() (restore func()) {
	etcd := e.server.etcd(e.T)
	stored := func() map[string]string {
		all, err := etcd.Get(e.Context(), "/", clientv3.WithPrefix())
		must(e.T, err)
		values := map[string]string{}
		for _, kv := range all.Kvs {
			if strings.Contains(string(kv.Key), "/lbbindings/") {
				values[string(kv.Key)] = string(kv.Value)
			}
		}
		return values
	}
	saved := stored()
	return func() {
		var writes []clientv3.Op
		for key := range stored() {
			if saved[key] == "" {
				writes = append(writes, clientv3.OpDelete(key))
			}
		}
		for key, value := range saved {
			writes = append(writes, clientv3.OpPut(key, value))
		}
		_, err := etcd.Txn(e.Context()).Then(writes...).Commit()
		must(e.T, err)
	}
}

func TestAfterARestoreAnAddressStaysWithItsBalancer(t *testing.T) {
	e := newPoolSite(t, ipA+"-"+ipD)
	other, stateDir, port, controlPort := e.otherNamespace(), t.TempDir(), e.freePort(), e.freePort()
	stopHost := e.runHostAt(stateDir, controlPort)
	e.bindAt("chosen", port)
	eventually(t, e.isAt("chosen", ipA))
	e.bindAt("named", port, ipB)
	eventually(t, e.isAt("named", ipB))
	restore := e.saveBindings()

	for _, name := range []string{"chosen", "named"} {
		e.deleteBinding(name)
		eventually(t, e.bindingGone(name))
	}
	other.bindAt("newer", e.freePort(), ipA, ipB)
	eventually(t, other.isAt("newer", ipA, ipB))
	stopHost()
	restore()
	e.server.restart(t)
	e.runHostAt(stateDir, controlPort)

	eventually(t, e.isAt("chosen", ipC))
	eventually(t, e.bindingIs("named", "Ready", "False/Conflict", "another namespace"))
	other.bindAt("newer", e.freePort(), ipA, ipB)
	eventually(t, other.isAt("newer", ipA, ipB))
	other.deleteBinding("newer")
	eventually(t, e.isAt("named", ipB))
}

func TestAFirstPoolMovesBalancersAsFarAsItLasts(t *testing.T) {
	e := newPoolSite(t)
	e.runHost()
	e.bind("one")
	e.bind("two")
	eventually(t, e.bindingIs("one", "Ready", "True/Ready"))
	eventually(t, e.bindingIs("two", "Ready", "True/Ready"))
	must(t, e.poolIs()())

	c := e.server.warnedClient(t, runtime.ContentTypeJSON)
	must(t, c.patchProvider("edge", poolPatch(ipA)))
	c.wantWarning("2 of this provider's bindings")
	moved, left := "one", "two"
	eventually(t, func() error {
		moved, left = left, moved
		return e.isAt(moved, ipA)()
	})
	eventually(t, e.bindingIs(left, "Degraded", "True/PoolExhausted", "goes on serving"))
	must(t, e.bindingIs(left, "Ready", "True/Ready")())

	must(t, c.patchProvider("edge", poolPatch(ipA, ipB)))
	c.wantWarning("")
	eventually(t, e.isAt(left, ipB))
}

func TestManyBindingsAtOnceGetDistinctAddresses(t *testing.T) {
	const count = 100
	e := newPoolSite(t, "203.0.113.0/24")
	e.runHost()
	port := e.freePort()
	for i := range count {
		e.bindAt(fmt.Sprint("web-", i), port)
	}
	eventually(t, func() error {
		list, err := e.bindings().List(t.Context(), metav1.ListOptions{})
		must(t, err)
		addresses := sets.New[string]()
		for _, binding := range list.Items {
			if err := hasCondition(binding.Status.Conditions, "Ready", "True/Ready"); err != nil {
				return err
			}
			addresses.Insert(binding.Status.Addresses...)
		}
		if pool := e.get().Status.Pool; len(addresses) != count || addresses.Has("203.0.113.0") || pool.Free != 254-count || len(pool.Addresses) != count {
			return fmt.Errorf("the bindings have %d addresses, and the pool is %+v", len(addresses), pool)
		}
		return nil
	})
}

func TestAPoolIsGuardedAtAdmission(t *testing.T) {
	e := newPoolSite(t, ipA+"-"+ipC)
	e.runHost()
	c := e.server.warnedClient(t, runtime.ContentTypeJSON)
	wantError(t, e.setPool("203.0.113.11/24"), apierrors.IsInvalid, "spec.addresses[0]", "203.0.113.0/24 for the whole network")

	_, err := e.providers().Create(t.Context(), &v1alpha1.LBProvider{
		ObjectMeta: metav1.ObjectMeta{Name: "other"}, Spec: v1alpha1.LBProviderSpec{Addresses: []string{"203.0.113.0/24"}},
	}, metav1.CreateOptions{})
	wantError(t, err, apierrors.IsInvalid, ipA+" is in the pool of the LBProvider edge")
	c.addProvider("other", v1alpha1.LBProviderSpec{Announce: v1alpha1.AnnounceLayer2})
	c.wantWarning("spec.announce has no effect")
	must(t, c.patchProvider("other", poolPatch(ipD)))
	wantError(t, e.setPool(ipA+"-"+ipD), apierrors.IsInvalid, "LBProvider other")

	e.bind("web")
	eventually(t, e.isAt("web", ipA))
	wantError(t, e.setPool(ipB), apierrors.IsInvalid, ipA+" is in use by the binding "+e.key("web"))
	must(t, e.setPool(ipA))

	forged, err := e.bindings().Patch(t.Context(), "web", types.MergePatchType, []byte(`{"status": {"addresses": ["203.0.113.1"]}}`), metav1.PatchOptions{}, "status")
	must(t, err)
	if !slices.Equal(forged.Status.Addresses, []string{ipA}) {
		t.Errorf("a client has made status.addresses %v", forged.Status.Addresses)
	}
}
