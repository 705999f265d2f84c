package plugin

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf16"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// statusReport is what status shows. Its JSON is released, and docs/kubectl-peering.md describes
// it: add fields, but never rename or remove one.
type statusReport struct {
	Time     metav1.Time     `json:"time"`
	Bindings []bindingReport `json:"bindings"`
	// Replicas is nil for one binding, and if they cannot be read.
	Replicas *replicasReport `json:"replicas,omitempty"`
}

type bindingReport struct {
	Namespace    string                    `json:"namespace"`
	Name         string                    `json:"name"`
	Provider     string                    `json:"provider"`
	Hosts        []v1alpha1.ProviderHost   `json:"hosts,omitempty"`
	Addresses    []string                  `json:"addresses,omitempty"`
	Pool         *v1alpha1.PoolStatus      `json:"pool,omitempty"`
	NodeSelector *metav1.LabelSelector     `json:"nodeSelector,omitempty"`
	Counts       v1alpha1.BackendCounts    `json:"counts"`
	Conditions   []metav1.Condition        `json:"conditions,omitempty"`
	Skipped      []v1alpha1.SkippedBackend `json:"skipped,omitempty"`
	// Live tells whether Backends has the leader's view.
	Live      bool            `json:"live"`
	LiveError string          `json:"liveError,omitempty"`
	Backends  []backendReport `json:"backends"`
}

type backendReport struct {
	Name         string   `json:"name"`
	Node         bool     `json:"node,omitempty"`
	Addresses    []string `json:"addresses,omitempty"`
	State        string   `json:"state"`
	Reason       string   `json:"reason,omitempty"`
	Message      string   `json:"message,omitempty"`
	LeaseSeconds *int32   `json:"leaseSeconds,omitempty"`
	// Weight is nil for a Node, and for a peer that the binding no longer selects.
	Weight  *int32 `json:"weight,omitempty"`
	Version string `json:"version,omitempty"`

	// The rest come from the leader's view.
	Traffic       *bool                    `json:"traffic,omitempty"`
	Check         v1alpha1.CheckVerdict    `json:"check,omitempty"`
	Connections   *int32                   `json:"connections,omitempty"`
	DrainWaitsFor string                   `json:"drainWaitsFor,omitempty"`
	Hosts         []v1alpha1.BackendOnHost `json:"hosts,omitempty"`

	holdsLease bool
}

func newStatusReport(read statusReading, leases secondsLeft, now time.Time) statusReport {
	report := statusReport{Time: metav1.NewTime(now), Bindings: make([]bindingReport, len(read.views)), Replicas: read.replicas}
	for i, b := range read.views {
		report.Bindings[i] = b.report(leases)
	}
	return report
}

func (b bindingView) report(leases secondsLeft) bindingReport {
	status := &b.binding.Status
	r := bindingReport{
		Namespace: b.binding.Namespace, Name: b.binding.Name, Provider: b.binding.Spec.Provider, NodeSelector: b.spec().NodeSelector,
		Counts: ptr.Deref(status.Backends, v1alpha1.BackendCounts{}), Conditions: status.Conditions, Skipped: status.Skipped,
		Hosts: b.provider.Hosts, Pool: b.pool(), Live: b.live != nil, Backends: []backendReport{},
	}
	if b.liveErr != nil {
		r.LiveError = b.liveErr.Error()
	}
	for _, ingress := range status.Ingress {
		for _, port := range b.spec().Ports {
			// TCP and UDP can share a port.
			if address := net.JoinHostPort(cmp.Or(ingress.IP, ingress.Hostname), strconv.Itoa(int(port.Port))); !slices.Contains(r.Addresses, address) {
				r.Addresses = append(r.Addresses, address)
			}
		}
	}
	selected := map[string]bool{}
	for _, backend := range b.backends {
		peer := backend.peer
		selected[peer.Name] = true
		row := backendReport{
			Name: peer.Name, Addresses: peer.Spec.Addresses, State: backend.state, Reason: backend.reason,
			Weight: new(ptr.Deref(peer.Spec.Weight, 1)), Version: peer.Spec.Version, holdsLease: holdsLease(peer),
		}
		if seconds, ok := leases[peer]; ok {
			row.LeaseSeconds = &seconds
		}
		r.Backends = append(r.Backends, row.with(b.live[peer.Name]))
	}
	for name, live := range b.live {
		if !selected[name] {
			r.Backends = append(r.Backends, backendReport{Name: name, Node: live.Node, Addresses: live.Addresses, State: b.stateOf(live)}.with(live))
		}
	}
	slices.SortFunc(r.Backends, func(x, y backendReport) int { return cmp.Compare(x.Name, y.Name) })
	return r
}

// pool returns the status of the provider's pool, with only the binding's own addresses.
func (b bindingView) pool() *v1alpha1.PoolStatus {
	pool := b.provider.Pool
	if pool == nil {
		return nil
	}
	own := &v1alpha1.PoolStatus{Total: pool.Total, Free: pool.Free}
	for _, address := range pool.Addresses {
		if slices.Contains(b.binding.Status.Addresses, address.IP) {
			own.Addresses = append(own.Addresses, address)
		}
	}
	return own
}

// with adds the leader's view, which may be nil.
func (r backendReport) with(live *v1alpha1.BackendStatus) backendReport {
	if live == nil {
		return r
	}
	if r.Reason = cmp.Or(r.Reason, live.Reason); r.Reason == live.Reason {
		r.Message = live.Message
	}
	r.Traffic, r.Check, r.Connections, r.DrainWaitsFor, r.Hosts = &live.Ready, live.Check, live.Connections, live.DrainWaitsFor, live.Hosts
	return r
}

// stateOf returns the state of a backend that is not among the selected peers.
func (b bindingView) stateOf(live *v1alpha1.BackendStatus) string {
	switch live.Reason {
	case "", v1alpha1.ReasonChecksFailing, v1alpha1.ReasonChecksPending, v1alpha1.ReasonZeroWeight, v1alpha1.ReasonStandby:
		return stateReady
	case v1alpha1.ReasonDraining, v1alpha1.ReasonNotSelected:
		return stateDraining
	}
	if slices.ContainsFunc(b.binding.Status.Skipped, func(s v1alpha1.SkippedBackend) bool { return s.Name == live.Name }) {
		return stateSkipped
	}
	return stateNotReady
}

// writeJSON writes one line if indent is empty. Unlike encoding/json alone, it escapes every
// character that a terminal could act on.
func (r statusReport) writeJSON(w io.Writer, indent string) error {
	var encoded strings.Builder
	encoder := json.NewEncoder(&encoded)
	encoder.SetIndent("", indent)
	if err := encoder.Encode(r); err != nil {
		return err
	}
	var safe bytes.Buffer
	for _, char := range encoded.String() {
		if char == '\n' || unicode.IsPrint(char) {
			safe.WriteRune(char)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, char) {
			fmt.Fprintf(&safe, `\u%04x`, unit)
		}
	}
	_, err := safe.WriteTo(w)
	return err
}
