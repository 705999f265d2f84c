package membership

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/internal/probe"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/backends"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/convert"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	// defaultWindow stands in for the lease duration of a peer that has neither lease nor probe.
	defaultWindow = 15 * time.Second
	// scaleDownTaint is put on a Node by the cluster autoscaler before it removes it.
	scaleDownTaint = "ToBeDeletedByClusterAutoscaler"
)

// Member is all that a plan needs of a peer or a Node. It is immutable.
type Member struct {
	Backend provider.Backend
	Created time.Time
	Liveness

	labels labels.Set
	// excluded marks a Node that no balancer may use. Peers on it still take its provider ID.
	excluded bool
}

// Signal is what the monitoring (a lease, a probe or the cloud) says of a member.
type Signal int

const (
	// NoSignal is for members that are unmonitored, have yet to start, or left on purpose.
	NoSignal Signal = iota
	// Heard members show that monitoring works, even if they say that they are not ready.
	Heard
	// Lost members have an expired lease, an unreachable probe or no cloud instance.
	Lost
)

// Liveness is a member's signal, with what onLivenessLoss needs to know about it.
type Liveness struct {
	Signal Signal
	// Since is when the signal began.
	Since time.Time
	// Window is how long the monitoring takes to notice a loss, such as the lease
	// duration. Members that fail together are seen as lost up to that far apart.
	Window time.Duration
	// Keepable means that the member is lost, and was Ready until then.
	Keepable bool
}

func (m *Member) equal(other *Member) bool {
	return m.excluded == other.excluded && m.Signal == other.Signal && m.Since.Equal(other.Since) &&
		m.Window == other.Window && m.Keepable == other.Keepable && m.Created.Equal(other.Created) &&
		maps.Equal(m.labels, other.labels) && backends.Equal(&m.Backend, &other.Backend)
}

// Matches tells whether the selector matches the member's labels.
func (m *Member) Matches(selector labels.Selector) bool { return selector.Matches(m.labels) }

// NeedsNode tells whether the member is a peer that takes its provider ID from its Node.
func (m *Member) NeedsNode() bool {
	return !m.Backend.Node && m.Backend.ProviderID == "" && m.Backend.NodeName != ""
}

// SameBackends compares two lists, in constant time if they are the same slice.
func SameBackends(a, b []provider.Backend) bool {
	if len(a) != len(b) || len(a) == 0 || &a[0] == &b[0] {
		return len(a) == len(b)
	}
	for i := range a {
		if !backends.Equal(&a[i], &b[i]) {
			return false
		}
	}
	return true
}

// ForPeer returns the member for a peer.
func ForPeer(peer *v1alpha1.PeerEndpoint) *Member {
	m := &Member{labels: peer.Labels, Created: peer.CreationTimestamp.Time, Backend: convert.Peer(peer)}
	ready := meta.FindStatusCondition(peer.Status.Conditions, v1alpha1.ConditionReady)
	switch {
	case ready == nil:
		return m
	case peer.DeletionTimestamp != nil, ready.Reason == v1alpha1.ReasonDraining, ready.Reason == v1alpha1.ReasonReleased:
		m.Backend.State = provider.BackendDraining
		return m
	case ready.Status == metav1.ConditionTrue:
		m.Backend.State = provider.BackendReady
	}
	m.Liveness = livenessOf(peer, ready)
	return m
}

func livenessOf(peer *v1alpha1.PeerEndpoint, ready *metav1.Condition) Liveness {
	status := &peer.Status
	if status.Lease == nil && status.Probe == nil && status.Instance == nil || ready.Reason == v1alpha1.ReasonPending {
		return Liveness{Signal: NoSignal}
	}
	lease, verdict := ptr.Deref(status.Lease, v1alpha1.LeaseRecord{}), ptr.Deref(status.Probe, v1alpha1.ProbeStatus{})
	l := Liveness{Signal: Lost, Since: ready.LastTransitionTime.Time, Window: windowOf(peer)}
	// Prefer the times of the lease and the probe. The condition's time is in whole
	// seconds, and does not move when one reason for False replaces another.
	notBefore := func(t *metav1.MicroTime) {
		if t != nil && t.After(l.Since) {
			l.Since = t.Time
		}
	}
	switch {
	case ready.Reason == v1alpha1.ReasonInstanceGone:
		// The cloud has confirmed this loss, so the peer is never kept.
		return l
	case ready.Reason == v1alpha1.ReasonLeaseExpired && status.Lease != nil:
		notBefore(lease.EndTime)
	case ready.Reason == v1alpha1.ReasonUnreachable && status.Probe != nil:
		notBefore(verdict.LastTransitionTime)
	default:
		l.Signal = Heard
		notBefore(lease.AcquireTime)
		notBefore(verdict.LastTransitionTime)
		return l
	}
	leaseWasReady := peer.Spec.Lease == nil || lease.State == v1alpha1.LeaseStateReady
	probeWasPassing := peer.Spec.Probe == nil && status.Probe == nil || verdict.Result == v1alpha1.ProbeSuccess ||
		verdict.Result == v1alpha1.ProbeUnreachable && verdict.PreviousResult == v1alpha1.ProbeSuccess
	l.Keepable = leaseWasReady && probeWasPassing
	return l
}

func windowOf(peer *v1alpha1.PeerEndpoint) time.Duration {
	if lease := peer.Spec.Lease; lease != nil {
		return time.Duration(lease.DurationSeconds) * time.Second
	}
	if p := peer.Spec.Probe; p != nil {
		check := max(cmp.Or(p.PeriodSeconds, probe.DefaultPeriodSeconds), cmp.Or(p.TimeoutSeconds, probe.DefaultTimeoutSeconds))
		return time.Duration(check*cmp.Or(p.FailureThreshold, probe.DefaultFailureThreshold)) * time.Second
	}
	return defaultWindow
}

// ForNode returns the member for a Node. Like Kubernetes' service controller it
// ignores the Node's readiness, and leaves that to the balancer's own health check.
func ForNode(node *corev1.Node) *Member {
	m := &Member{labels: node.Labels, Created: node.CreationTimestamp.Time, excluded: node.DeletionTimestamp != nil, Backend: provider.Backend{
		Name: node.Name, Node: true, NodeName: node.Name, State: provider.BackendReady, Weight: 1,
		Zone: node.Labels[corev1.LabelTopologyZone], ProviderID: node.Spec.ProviderID,
	}}
	if value, labelled := node.Labels[corev1.LabelNodeExcludeBalancers]; labelled {
		exclude, err := strconv.ParseBool(value)
		m.excluded = m.excluded || exclude || err != nil
	}
	m.excluded = m.excluded || slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == scaleDownTaint })

	// Take one address of each family, and prefer internal ones.
	for _, kind := range []corev1.NodeAddressType{corev1.NodeInternalIP, corev1.NodeExternalIP} {
		for _, address := range node.Status.Addresses {
			ip, err := netip.ParseAddr(address.Address)
			sameFamily := func(have netip.Addr) bool { return have.Is4() == ip.Unmap().Is4() }
			if err == nil && address.Type == kind && !slices.ContainsFunc(m.Backend.Addresses, sameFamily) {
				m.Backend.Addresses = append(m.Backend.Addresses, ip.Unmap())
			}
		}
	}
	return m
}
