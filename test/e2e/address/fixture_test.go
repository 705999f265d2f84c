//go:build e2e

package address_test

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// quietPeriod is how long a test watches to see that nothing moves. An address that is not renewed is gone by then.
const quietPeriod = 2 * time.Second

// webSite is an Edge with the backend a, and the addresses of the bindings that lead to it.
type webSite struct {
	*framework.Edge
	addresses []netip.Addr
}

// startWebSite starts an Edge with the binding web, and waits until its two addresses answer.
func startWebSite(t *testing.T, options framework.EdgeOptions) *webSite {
	t.Helper()
	w := &webSite{Edge: framework.StartEdge(t, options)}
	w.AddBackend(t, "a")
	w.addresses = w.Bind(t, "web")
	if len(w.addresses) != 2 || !w.addresses[0].Is4() || !w.addresses[1].Is6() {
		t.Fatalf("the binding has %v, want an address of each family", w.addresses)
	}
	w.awaitServed(t)
	return w
}

// awaitServed waits until each address answers, and is on exactly one of these hosts, or of all hosts.
func (w *webSite) awaitServed(t *testing.T, candidates ...*framework.EdgeHost) {
	t.Helper()
	for _, address := range w.addresses {
		w.AwaitServed(t, address, candidates...)
	}
}

// changesSince checks each address's changes since a time.
func (w *webSite) changesSince(t *testing.T, since time.Time, wrong func(framework.AddressChanges) bool) (err error) {
	t.Helper()
	for _, address := range w.addresses {
		if changes := w.Changes(t, address, since); wrong(changes) {
			err = errors.Join(err, fmt.Errorf("%s has had the changes %v", address, changes))
		}
	}
	return err
}

// expectNoMove fails the test if any machine has gained or lost an address since that time.
func (w *webSite) expectNoMove(t *testing.T, since time.Time) {
	t.Helper()
	if err := w.changesSince(t, since, func(c framework.AddressChanges) bool { return len(c) > 0 }); err != nil {
		t.Fatalf("nothing should have moved: %v", err)
	}
}

// expectQuiet is expectNoMove after quietPeriod, throughout which the addresses must answer.
func (w *webSite) expectQuiet(t *testing.T, since time.Time) {
	t.Helper()
	clients := w.startClients(t)
	time.Sleep(quietPeriod)
	w.expectNoMove(t, since)
	clients.StopClean(t)
}

// expectNeverShared fails the test if two machines have had an address at once since that time.
func (w *webSite) expectNeverShared(t *testing.T, since time.Time) {
	t.Helper()
	if err := w.changesSince(t, since, framework.AddressChanges.Shared); err != nil {
		t.Fatalf("there were two holders: %v", err)
	}
}

// startClients makes requests to all the addresses, each on a new connection.
func (w *webSite) startClients(t *testing.T) *framework.Load {
	addresses := slices.Clone(w.addresses)
	return framework.StartLoad(t, 10, func(context.Context) (_ string, err error) {
		for _, address := range addresses {
			err = errors.Join(err, w.Serves(address))
		}
		return "", err
	})
}

// startSessions opens one connection to each address, and keeps making requests on them.
func (w *webSite) startSessions(t *testing.T) *framework.Load {
	t.Helper()
	var sessions []*framework.Session
	for _, address := range w.addresses {
		sessions = append(sessions, w.Visitor.OpenSession(t, framework.AtEdgePort(address)))
	}
	var inUse sync.Mutex
	return framework.StartLoad(t, 20, func(context.Context) (_ string, err error) {
		inUse.Lock()
		defer inUse.Unlock()
		for _, session := range sessions {
			err = errors.Join(err, session.Check())
		}
		return "", err
	})
}

// awaitProvider waits until check accepts the LBProvider's status.
func (w *webSite) awaitProvider(t *testing.T, what string, check func(v1alpha1.LBProviderStatus) bool) {
	t.Helper()
	framework.Eventually(t, "the provider to show "+what, func() error {
		provider, err := w.Peering.LBProviders().Get(t.Context(), framework.EdgeProvider, metav1.GetOptions{})
		if err == nil && !check(provider.Status) {
			err = fmt.Errorf("it has the pool %+v and the conditions %+v", provider.Status.Pool, provider.Status.Conditions)
		}
		return err
	})
}

// poolEntry returns what the status says of an address, which is nothing if it is not in use.
func poolEntry(status v1alpha1.LBProviderStatus, address netip.Addr) v1alpha1.PoolAddress {
	if status.Pool != nil {
		for _, entry := range status.Pool.Addresses {
			if entry.IP == address.String() {
				return entry
			}
		}
	}
	return v1alpha1.PoolAddress{}
}

// awaitHoldersInStatus waits until the status names the machines that have each address.
func (w *webSite) awaitHoldersInStatus(t *testing.T) {
	t.Helper()
	w.awaitProvider(t, "the holders", func(status v1alpha1.LBProviderStatus) bool {
		return !slices.ContainsFunc(w.addresses, func(address netip.Addr) bool {
			return !slices.Equal(poolEntry(status, address).Holders, w.Holders(t, address))
		})
	})
}

// awaitDegraded waits until the LBProvider is Degraded for this reason, with these parts in the message.
func (w *webSite) awaitDegraded(t *testing.T, reason string, parts ...string) {
	t.Helper()
	w.awaitProvider(t, fmt.Sprint(reason, " and ", parts), func(status v1alpha1.LBProviderStatus) bool {
		degraded := meta.FindStatusCondition(status.Conditions, v1alpha1.ConditionDegraded)
		return degraded != nil && degraded.Status == metav1.ConditionTrue && degraded.Reason == reason && framework.HasText(degraded.Message, parts...) == nil
	})
}

// awaitBindingReason waits until a condition of a binding has this reason, with these parts in the message.
func (w *webSite) awaitBindingReason(t *testing.T, name, reason string, parts ...string) {
	t.Helper()
	framework.Eventually(t, fmt.Sprint("the binding ", name, " to show ", reason, " and ", parts), func() error {
		binding, err := w.Peering.LBBindings(metav1.NamespaceDefault).Get(t.Context(), name, metav1.GetOptions{})
		if err == nil && !slices.ContainsFunc(binding.Status.Conditions, func(c metav1.Condition) bool {
			return c.Reason == reason && framework.HasText(c.Message, parts...) == nil
		}) {
			err = fmt.Errorf("it has the conditions %+v", binding.Status.Conditions)
		}
		return err
	})
}

// awaitOutput waits until kubectl prints all these parts.
func (w *webSite) awaitOutput(t *testing.T, args []string, parts ...string) {
	t.Helper()
	framework.Eventually(t, fmt.Sprint("the output of kubectl ", args), func() error { return framework.HasText(w.Kubectl(t, args...), parts...) })
}

// awaitGone waits until no machine has any of these addresses.
func (w *webSite) awaitGone(t *testing.T, addresses ...netip.Addr) {
	t.Helper()
	for _, address := range addresses {
		framework.Eventually(t, fmt.Sprint(address, " to be given up"), func() error {
			if holders := w.Holders(t, address); len(holders) > 0 {
				return fmt.Errorf("it is on %q", holders)
			}
			return nil
		})
	}
}

// step runs a subtest that later ones build on, so its failure ends the test.
func step(t *testing.T, name string, run func(*testing.T)) {
	t.Helper()
	if !t.Run(name, run) {
		t.FailNow()
	}
}
