package balancer

// This file tells package announce which floating addresses this host serves, and answers the server's calls about them.

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/announce"
	"github.com/peer-apiserver/peer-apiserver/internal/announce/beat"
	"github.com/peer-apiserver/peer-apiserver/internal/announce/rule"
	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	// followPeriod is how often the data plane's addresses are read, and it is asked whether it runs.
	followPeriod = 100 * time.Millisecond
	// downAfter is how long the data plane may fail to answer. HAProxy is restarted after a crash in less.
	downAfter = time.Second
	// savePeriod is how often the state is saved if only the balancers have changed.
	savePeriod = time.Second
	// announceGate orders the calls of announce in the fence. No balancer has such an ID.
	announceGate = protocol.PathAnnounce
	keySize      = 32
	maxOthers    = 64
)

// addresses connects the announcer to the data plane, the server and the disk.
type addresses struct {
	plane     hostlb.Provider
	announcer *announce.Announcer
	file      *addressFile
	// unknownHosts means that there may be hosts which the server has not named, as with --bootstrap.
	unknownHosts bool
	planeDown    atomic.Bool

	mu           sync.Mutex
	state        addressState
	bootstrapped map[netip.Addr]v1alpha1.AnnounceMode
	// behind has the IDs of the balancers that run an older spec here than on other hosts.
	behind sets.Set[string]
}

func openAddresses(ctx context.Context, c config, plane hostlb.Provider, files *statefile.Tracker, unknownHosts bool) (*addresses, error) {
	file, state, err := openAddressFile(ctx, c.stateDir, files)
	if err != nil {
		return nil, err
	}
	announcer := announce.New(announce.Options{Listen: c.listen, DataPlaneOutlives: c.provider == providerHAProxy, Leftovers: state.Addresses})
	announcer.SetVersion(state.Applied)
	return &addresses{plane: plane, announcer: announcer, file: file, state: state, unknownHosts: unknownHosts, behind: sets.New[string]()}, nil
}

// run announces until ctx ends. It must return before the data plane is closed.
func (a *addresses) run(ctx context.Context) {
	a.update(func() {})
	var helpers sync.WaitGroup
	helpers.Go(func() { a.watchDataPlane(ctx) })
	helpers.Go(func() { wait.UntilWithContext(ctx, func(context.Context) { a.update(func() {}) }, followPeriod) })
	helpers.Go(func() { wait.UntilWithContext(ctx, a.save, savePeriod) })
	a.announcer.Run(ctx)
	helpers.Wait()
	a.save(ctx)
}

// update changes the state, and passes the result to the announcer.
func (a *addresses) update(change func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	change()
	orders := &a.state.Orders
	config := announce.Config{
		Addresses: map[netip.Addr]v1alpha1.AnnounceMode{}, DataPlaneDown: a.planeDown.Load(),
		Name: orders.Name, Drained: orders.Drained, Lone: len(orders.Others)+len(a.bootstrapped) == 0 && !a.unknownHosts,
	}
	for _, ip := range a.plane.Floating() {
		if mode := a.bootstrapped[ip]; mode != "" {
			config.Addresses[ip] = mode
		} else if orders.Mode != "" {
			config.Addresses[ip] = orders.Mode
		}
	}
	if orders.Mode != "" {
		for _, other := range orders.Others {
			config.Others = append(config.Others, beat.Peer(other))
		}
	}
	a.state.Addresses = slices.SortedFunc(maps.Keys(config.Addresses), netip.Addr.Compare)
	a.announcer.Set(config)
}

func (a *addresses) save(ctx context.Context) {
	a.file.save(ctx, func() addressState {
		a.mu.Lock()
		defer a.mu.Unlock()
		return a.state
	})
}

// watchDataPlane goes by answers that fail, and not by the time alone, which also passes while this process is paused.
func (a *addresses) watchDataPlane(ctx context.Context) {
	answeredAt := time.Now()
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		var err error
		if report, _ := a.announcer.Report(); report != nil && len(report.Addresses) > 0 {
			err = a.plane.Answers()
		}
		if err == nil {
			answeredAt = time.Now()
		}
		if down := time.Since(answeredAt) >= downAfter; a.planeDown.Swap(down) != down {
			a.update(func() {})
			klog.FromContext(ctx).Info("The data plane's health has changed", "answers", !down, "err", err)
		}
	}, followPeriod)
}

// setBootstrapped gives the addresses of the balancers from --bootstrap that no binding has adopted.
func (a *addresses) setBootstrapped(modes map[netip.Addr]v1alpha1.AnnounceMode) {
	a.update(func() { a.bootstrapped = modes })
}

// mode returns how the provider announces its pool, or "".
func (a *addresses) mode() v1alpha1.AnnounceMode {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.state.Orders.Mode
}

// setBehind notes whether a balancer runs an older spec here than on other hosts.
func (a *addresses) setBehind(id string, behind bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if behind {
		a.behind.Insert(id)
	} else {
		a.behind.Delete(id)
	}
}

// applied notes a change of a balancer, so that a host which has missed it ranks lower. It counts
// none while a balancer is behind, since a later change does not make up for the one that was refused.
func (a *addresses) applied(stamp protocol.Stamp) {
	a.mu.Lock()
	defer a.mu.Unlock()
	// The fence has seen to the term, which falls only when the host joins another installation.
	if len(a.behind) == 0 && (stamp.Term != a.state.Applied.Term || stamp.Sequence > a.state.Applied.Sequence) {
		a.state.Applied = rule.Version(stamp)
		a.announcer.SetVersion(a.state.Applied)
	}
}

// setOrders carries out the server's call. With empty orders, the host gives the provider's addresses up.
func (a *addresses) setOrders(ctx context.Context, orders protocol.Announce) {
	orders.Stamp = protocol.Stamp{}
	a.update(func() {
		if a.state.Orders = orders; orders.Mode == "" {
			// A revoked host may never hear of these balancers again.
			clear(a.behind)
		}
	})
	a.save(ctx)
}

func validateOrders(orders *protocol.Announce) error {
	if !slices.Contains([]v1alpha1.AnnounceMode{"", v1alpha1.AnnounceLayer2, v1alpha1.AnnounceRouted}, orders.Mode) {
		return &protocol.Error{Code: protocol.CodeUnsupported, Message: "this peer-balancer announces only by Layer2 and Routed; upgrade it"}
	}
	if len(orders.Others) > maxOthers {
		return invalid("others: at most %d hosts", maxOthers)
	}
	if orders.Mode != "" && len(validation.IsDNS1123Subdomain(orders.Name)) > 0 {
		return invalid("name %.64q must be a DNS name", orders.Name)
	}
	names := sets.New(orders.Name)
	for i, other := range orders.Others {
		if len(validation.IsDNS1123Subdomain(other.Name)) > 0 || names.Has(other.Name) || len(other.Key) != keySize {
			return invalid("others[%d] must have a DNS name of its own, and a key of %d bytes", i, keySize)
		}
		names.Insert(other.Name)
	}
	return nil
}

// poll answers once the report differs from the one that the cursor stands for, or after pollHold.
func (a *addresses) poll(ctx context.Context, request protocol.Addresses) (reply protocol.AddressesReply, _ error) {
	for timeout := time.After(pollHold); ; {
		report, outdated := a.announcer.Report()
		if report != nil {
			if reply = addressesReply(report); reply.Cursor != request.Cursor {
				return reply, nil
			}
		}
		select {
		case <-outdated:
		case <-timeout:
			return reply, nil
		case <-ctx.Done():
			return reply, ctx.Err()
		}
	}
}

func addressesReply(report *announce.Report) protocol.AddressesReply {
	reply := protocol.AddressesReply{Networks: report.Networks, Unheard: report.Unheard}
	for _, r := range report.Addresses {
		reply.Addresses = append(reply.Addresses, protocol.AddressReport(r))
	}
	content, _ := json.Marshal(reply) // These types cannot fail.
	hash := sha256.Sum256(content)
	reply.Cursor = hex.EncodeToString(hash[:16])
	return reply
}
