// Package cluster makes the embedded etcds of several standalone servers one cluster. It joins one,
// admits and removes members, and keeps a replica that was removed from running.
//
// Beside etcd's own traffic, the members ask each other for a report, on the same port. That needs no
// quorum, so it also tells a replica that was down that it is out.
package cluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/types"
	"go.etcd.io/etcd/server/v3/etcdserver/api/membership"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/internal/server/embedded"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
)

// Member is this replica's embedded etcd, alone or in a cluster.
type Member struct {
	config *options.Config
	self   datadir.Member
	others *client
	// joinPeerURLs is set if this process has joined.
	joinPeerURLs map[string]string
	etcd         *embedded.Etcd

	// changing is held while members are added or removed.
	changing sync.Mutex
	// lastSurvey is nil until Supervise has made one.
	lastSurvey atomic.Pointer[[]Status]
	// missedVoter is when a survey last found a voter unhealthy, or nil.
	missedVoter atomic.Pointer[time.Time]
	defragmenter

	mu sync.Mutex
	// membership is what the data directory has. It is nil until a replica joins or is joined.
	membership *datadir.Membership
	// peerServer is nil until then too.
	peerServer *http.Server
}

// Endpoint is what etcd's clients dial.
func (m *Member) Endpoint() string { return m.etcd.Endpoint() }

// IsJoining says whether Start will give this replica its vote.
func (m *Member) IsJoining() bool { return m.isClustered() && m.state() != datadir.Voter }

// IsAlone says whether etcd has no other member.
func (m *Member) IsAlone() bool { return len(m.members()) == 1 }

// Close stops etcd, which first hands its leadership over.
func (m *Member) Close() {
	if m.etcd != nil {
		m.etcd.Close()
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.peerServer != nil {
		_ = m.peerServer.Close()
	}
}

func (m *Member) id() types.ID { return m.etcd.Server.MemberID() }

// members is etcd's list, as far as this member has applied its log.
func (m *Member) members() []*membership.Member { return m.etcd.Server.Cluster().Members() }

func (m *Member) identity() identity {
	return identity{ClusterID: uint64(m.etcd.Server.Cluster().ID()), MemberID: uint64(m.id())}
}

func (m *Member) isClustered() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.membership != nil
}

func (m *Member) state() datadir.MemberState {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.membership.State
}

// update changes the Membership and stores it. It makes the founder's.
func (m *Member) update(change func(*datadir.Membership)) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	next := datadir.Membership{State: datadir.Voter, Member: m.self}
	if m.membership != nil {
		next = *m.membership
	}
	change(&next)
	if err := next.Write(m.config.DataDir); err != nil {
		return fmt.Errorf("cannot record this replica's membership: %w", err)
	}
	m.membership = &next
	return nil
}

// recordMembers stores what a restart needs to find the others.
func (m *Member) recordMembers() error {
	return m.update(func(stored *datadir.Membership) {
		stored.ClusterID, stored.MemberID, stored.Others = m.identity().ClusterID, m.identity().MemberID, nil
		for _, member := range m.members() {
			if member.ID != m.id() {
				stored.Others = append(stored.Others, datadir.Member{Name: member.Name, PeerURL: member.PeerURLs[0]})
				stored.Former = nil
			}
		}
	})
}

// listen opens the port for the other members.
func (m *Member) listen() (net.Listener, error) {
	listener, err := embedded.ListenForPeers(m.config.DataDir, m.config.EtcdPeerListenAddress())
	switch {
	case errors.Is(err, syscall.EADDRNOTAVAIL):
		return nil, fmt.Errorf("%w; if this machine's address has changed, give --bind-address the new one, and the other replicas will follow", err)
	case err != nil:
		return nil, fmt.Errorf("the port for etcd's members, which --etcd-peer-port chooses: %w", err)
	}
	return listener, nil
}

// serve answers the other members until Close.
func (m *Member) serve(listener net.Listener) {
	mux := http.NewServeMux()
	mux.Handle("/", m.etcd.PeerHandler())
	mux.HandleFunc("POST "+pathReport, answer(m.answerReport))
	mux.HandleFunc("POST "+pathMove, answer(m.answerMove))
	mux.HandleFunc("POST "+pathDefragment, answer(func(context.Context, request) (report, error) {
		m.orderDefragment()
		return report{}, nil
	}))
	// The log would have a line for each connection that a lost member leaves.
	server := &http.Server{Handler: mux, ReadTimeout: 5 * time.Minute, ErrorLog: log.New(io.Discard, "", 0)}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.peerServer = server
	go func() { _ = server.Serve(listener) }() // It returns at Close.
}
