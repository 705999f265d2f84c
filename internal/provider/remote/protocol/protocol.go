// Package protocol is what both ends of the remote provider share: the messages
// of docs/remote-protocol.md, and the credentials that protect them.
package protocol

import (
	"net/netip"
	"strings"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// The calls. Each is a POST of one JSON object, answered by another.
const (
	PathPing      = "/v1/ping"      // Ping → PingReply
	PathEnsure    = "/v1/ensure"    // Ensure → provider.Status
	PathDelete    = "/v1/delete"    // Delete → {}
	PathGet       = "/v1/get"       // provider.Balancer → provider.Status
	PathList      = "/v1/list"      // {} → ListReply
	PathConnected = "/v1/connected" // provider.Ref → ConnectedReply
	PathBackends  = "/v1/backends"  // provider.Ref → BackendsReply
	PathChanges   = "/v1/changes"   // Changes → ChangesReply
	PathAnnounce  = "/v1/announce"  // Announce → {}
	PathAddresses = "/v1/addresses" // Addresses → AddressesReply
)

// MaxMessageBytes limits the size of a request or a reply. It is enough for about 50,000
// backends.
const MaxMessageBytes = 16 << 20

// Ping checks that a balancer host is reachable, and tells it the leader's term.
type Ping struct {
	Term int64 `json:"term"`
}

// PingReply answers a Ping.
type PingReply struct {
	// Epoch changes whenever the host wants every balancer sent again, as after a restart.
	Epoch string `json:"epoch"`
}

// Stamp orders the calls that change a balancer.
type Stamp struct {
	// Term is higher for each new leader.
	Term int64 `json:"term"`
	// Sequence is higher for each later call in a term.
	Sequence int64 `json:"sequence"`
}

// Ensure creates a balancer or makes it match.
type Ensure struct {
	Stamp            `json:",inline"`
	provider.Request `json:",inline"`
	// Fallback means that Spec is the host's old one, because it has refused one that other hosts run.
	Fallback bool `json:"fallback,omitempty"`
}

// Delete removes a balancer.
type Delete struct {
	Stamp             `json:",inline"`
	provider.Balancer `json:",inline"`
}

// BootstrapIDPrefix begins the ID under which a host lists a balancer from its --bootstrap file, until
// a binding of the same namespace and name adopts it.
const BootstrapIDPrefix = "bootstrap-"

// IsBootstrapID tells such an ID from the server's, which are UUIDs.
func IsBootstrapID(id string) bool { return strings.HasPrefix(id, BootstrapIDPrefix) }

// ListReply lists every balancer of a balancer host.
type ListReply struct {
	Balancers []provider.Ref `json:"balancers"`
	// Addresses has the spec.addresses of each balancer that names any, by ID.
	Addresses map[string][]netip.Addr `json:"addresses,omitempty"`
}

// ConnectedReply names the backends that have open connections.
type ConnectedReply struct {
	Backends []string `json:"backends"`
}

// BackendsReply is what a balancer host sees of one balancer's backends.
type BackendsReply struct {
	Backends []provider.BackendReport `json:"backends"`
}

// Changes asks which balancers have a changed verdict. The host holds the call until one does.
type Changes struct {
	// Cursor is that of the last reply, or empty.
	Cursor string `json:"cursor,omitempty"`
}

// ChangesReply answers Changes.
type ChangesReply struct {
	// Cursor stands for the moment of this reply. Only the host can read it.
	Cursor string `json:"cursor"`
	// IDs are the balancers in which a verdict has changed since the request's cursor.
	IDs []string `json:"ids,omitempty"`
	// All means that any may have changed, because the host does not know the request's cursor.
	All bool `json:"all,omitempty"`
}
