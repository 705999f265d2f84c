//go:build e2e

// Package fleet runs many peers in one process, which the benchmark controls by RPC.
//
// The benchmark also compiles this package inside the released source tree, so it may use only what the
// release has.
package fleet

import (
	"context"
	"fmt"
	"net"
	"net/http/httptrace"
	"net/rpc"
	"os"
	"runtime/pprof"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/heartbeat"
)

// Connect makes the client that peer-agent would make from a kubeconfig, and has it report to observer.
type Connect func(kubeconfig string, observer *Observer) (heartbeat.Client, error)

// Main serves a Fleet on the unix socket that the program's argument names.
func Main(connect Connect) {
	klog.SetLogger(logr.Discard())
	listener, err := net.Listen("unix", os.Args[1])
	if err == nil {
		err = rpc.Register(&Fleet{connect: connect, members: map[string]*member{}})
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	rpc.Accept(listener)
}

// Fleet is the RPC service.
type Fleet struct {
	connect Connect

	mu sync.Mutex
	// members are the healthy peers: those that have not been killed or made to flap.
	members map[string]*member
}

type member struct {
	*Observer
	heartbeat *heartbeat.Heartbeat
	stop      context.CancelFunc
}

// Peer describes a peer to start.
type Peer struct {
	Name, Kubeconfig, Address string
	Labels                    map[string]string
	Lease                     time.Duration
}

// None stands for an RPC's missing argument or result.
type None struct{}

// Join starts a peer, and returns once the server has acknowledged it, or after a lease duration.
func (f *Fleet) Join(peer Peer, _ *None) error {
	observer := &Observer{lease: peer.Lease, joined: make(chan struct{})}
	client, err := f.connect(peer.Kubeconfig, observer)
	if err != nil {
		return err
	}
	object := &v1alpha1.PeerEndpoint{Spec: v1alpha1.PeerEndpointSpec{
		Addresses: []string{peer.Address},
		Ports:     []v1alpha1.PeerPort{{Port: 8080}},
		Lease:     &v1alpha1.LeasePolicy{DurationSeconds: int32(peer.Lease / time.Second)},
	}}
	object.Namespace, object.Name, object.Labels = "default", peer.Name, peer.Labels
	// A peer stops only when it is killed, so it gets no time to release its lease.
	h, err := heartbeat.New(heartbeat.Config{Client: client, Peer: object, ReleaseTimeout: time.Nanosecond})
	if err != nil {
		return err
	}
	// net.Dialer reports each attempt to the trace in its context.
	ctx, stop := context.WithCancel(httptrace.WithClientTrace(context.Background(), &httptrace.ClientTrace{
		ConnectStart: func(string, string) { observer.dialed() },
	}))
	f.mu.Lock()
	f.members[peer.Name] = &member{Observer: observer, heartbeat: h, stop: stop}
	f.mu.Unlock()
	go func() { _ = h.Run(ctx) }()
	select {
	case <-observer.joined:
	case <-time.After(peer.Lease):
	}
	return nil
}

// Kill stops a peer without a release.
func (f *Fleet) Kill(name string, _ *None) error {
	m, err := f.remove(name)
	if err == nil {
		m.killed.Store(true)
		m.stop()
	}
	return err
}

// Flapping describes how a peer flaps.
type Flapping struct {
	Name string
	// Delay is the time until the first change of readiness, and Period the time between changes.
	Delay, Period time.Duration
	Changes       int
}

// Flap makes a peer report NotReady and Ready in turn.
func (f *Fleet) Flap(flapping Flapping, _ *None) error {
	m, err := f.remove(flapping.Name)
	if err != nil {
		return err
	}
	go func() {
		next := time.Now().Add(flapping.Delay)
		for i := range flapping.Changes {
			time.Sleep(time.Until(next))
			m.heartbeat.SetReady(i%2 == 1)
			next = next.Add(flapping.Period)
		}
	}()
	return nil
}

func (f *Fleet) remove(name string) (*member, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	m, ok := f.members[name]
	if !ok {
		return nil, fmt.Errorf("%s is not a healthy peer of this fleet", name)
	}
	delete(f.members, name)
	return m, nil
}

// StartProfile begins a CPU profile of the fleet, which StopProfile saves to that file.
func (*Fleet) StartProfile(path string, _ *None) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	return pprof.StartCPUProfile(file)
}

// StopProfile ends the profile.
func (*Fleet) StopProfile(None, *None) error {
	pprof.StopCPUProfile()
	return nil
}

// Reset forgets the dials and acknowledgements so far.
func (f *Fleet) Reset(None, *None) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, m := range f.members {
		m.reset()
	}
	return nil
}

// Status sums up the healthy peers since the last Reset.
func (f *Fleet) Status(_ None, status *Status) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, m := range f.members {
		m.addTo(status)
	}
	return nil
}
