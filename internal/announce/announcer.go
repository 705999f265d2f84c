// Package announce puts floating addresses on this machine, and tells the network so. Package rule decides
// which, and package beat carries the heartbeats between hosts. One goroutine (loop.go) drives both and the kernel.
package announce

import (
	"net/netip"
	"reflect"
	"sync"
	"sync/atomic"

	"github.com/peer-apiserver/peer-apiserver/internal/announce/beat"
	"github.com/peer-apiserver/peer-apiserver/internal/announce/rule"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// Config is what a host is to announce. It is immutable.
type Config struct {
	// Addresses are those that the data plane listens on.
	Addresses map[netip.Addr]v1alpha1.AnnounceMode
	// DataPlaneDown is set while the data plane does not answer.
	DataPlaneDown bool

	Name    string
	Drained bool
	// Others get heartbeats.
	Others []beat.Peer
	// Lone means that no other host could take over. Addresses then have no lifetime, and outlast any fault.
	Lone bool
}

// Options are fixed for the life of an Announcer.
type Options struct {
	// Listen is the UDP address for heartbeats.
	Listen string
	// DataPlaneOutlives means that the data plane goes on when this process ends. Otherwise it hands its addresses over then.
	DataPlaneOutlives bool
	// Leftovers are the addresses that the last process may have held. Those that Config lacks are removed.
	Leftovers []netip.Addr
}

// Report is what a host knows of its addresses. It is immutable.
type Report struct {
	// Addresses is in order.
	Addresses []AddressReport
	// Networks are the machine's own addresses, each with the length of its subnet.
	Networks []netip.Prefix
	// Unheard names the other hosts that are silent.
	Unheard []string
}

// AddressReport has the fields of protocol.AddressReport, which describes them.
type AddressReport struct {
	IP              netip.Addr
	Held            bool
	HeldBy          string
	AnsweredBy      string
	Reason, Message string
}

// Announcer announces one host's addresses while Run runs. Any goroutine may call it.
type Announcer struct {
	// Takeovers counts the addresses that this host has taken, and Rejected the heartbeats that it has not accepted.
	Takeovers, Rejected atomic.Uint64

	options       Options
	config        atomic.Pointer[Config]
	configChanged chan struct{}
	version       atomic.Pointer[rule.Version]

	mu     sync.Mutex
	report *Report
	// outdated is closed when report is replaced.
	outdated chan struct{}
}

// New returns an Announcer with nothing to announce.
func New(options Options) *Announcer {
	a := &Announcer{options: options, configChanged: make(chan struct{}, 1), outdated: make(chan struct{})}
	a.config.Store(&Config{})
	a.version.Store(&rule.Version{})
	return a
}

// Set takes effect at once. Call it before Run too, or that would remove the Leftovers.
func (a *Announcer) Set(config Config) {
	if !reflect.DeepEqual(a.config.Swap(&config), &config) {
		select {
		case a.configChanged <- struct{}{}:
		default:
		}
	}
}

// SetVersion tells how current this host's balancers are.
func (a *Announcer) SetVersion(version rule.Version) { a.version.Store(&version) }

// Report returns the latest report, which is nil until Run has made one, and a channel that is closed at the next.
func (a *Announcer) Report() (*Report, <-chan struct{}) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.report, a.outdated
}

func (a *Announcer) publish(report *Report) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !reflect.DeepEqual(report, a.report) {
		close(a.outdated)
		a.report, a.outdated = report, make(chan struct{})
	}
}
