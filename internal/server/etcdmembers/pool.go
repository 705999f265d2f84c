// Package etcdmembers keeps a replica's etcd clients away from members that do not work.
//
// An etcd client spreads its calls over every member that it is connected to. A member
// that is frozen, or cut off from the others, keeps its connections open: calls to it
// run into their deadlines, and watches on it fall silent. So a Pool checks each member,
// and closes all connections to one that fails while another works. Clients then repeat
// their reads and resume their watches on the rest.
//
// The Pool acts as a dialer, because the API server library lets nothing else of its
// etcd clients be replaced.
package etcdmembers

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/httpproxy"
)

const (
	checkPeriod  = 200 * time.Millisecond
	checkTimeout = 2 * time.Second
	redialPeriod = 200 * time.Millisecond
)

var errAvoided = errors.New("this etcd member does not answer reads while another does")

// Pool tracks the connections of all clients to the members of one etcd cluster.
type Pool struct {
	// endpoints are the members' URLs. Here and below a member is known by its host and port.
	endpoints map[string]string

	mu          sync.Mutex
	roster      roster
	connections map[*connection]string
}

// NewPool returns a Pool with every endpoint in use. It fails if the clients would
// reach an endpoint by other means than a direct TCP connection.
func NewPool(endpoints []string) (*Pool, error) {
	p := &Pool{endpoints: map[string]string{}, connections: map[*connection]string{}}
	for _, endpoint := range endpoints {
		address, err := tcpAddress(endpoint)
		if err != nil {
			return nil, err
		}
		p.endpoints[address] = endpoint
	}
	p.roster = newRoster(slices.Collect(maps.Keys(p.endpoints)))
	return p, nil
}

// tcpAddress returns what an etcd client asks its dialer for.
func tcpAddress(endpoint string) (string, error) {
	address, proxy := httpproxy.GRPCRoute(endpoint)
	if address == "" {
		return "", fmt.Errorf("%s is a unix socket", endpoint)
	}
	// gRPC uses the proxy only with its own dialer, which the Pool would replace.
	if proxy != nil {
		return "", fmt.Errorf("%s is reached through HTTPS_PROXY; add it to NO_PROXY", endpoint)
	}
	return address, nil
}

// Run checks every endpoint until ctx ends. A check must need a quorum, and must not
// connect through the Pool.
func (p *Pool) Run(ctx context.Context, check func(ctx context.Context, endpoint string) error) {
	var checks sync.WaitGroup
	defer checks.Wait()
	for address, endpoint := range p.endpoints {
		checks.Go(func() {
			wait.UntilWithContext(ctx, func(ctx context.Context) {
				ctx, cancel := context.WithTimeout(ctx, checkTimeout)
				defer cancel()
				if check(ctx, endpoint) == nil {
					p.passed(klog.FromContext(ctx), address)
				}
			}, checkPeriod)
		})
	}
}

func (p *Pool) passed(logger klog.Logger, address string) {
	p.mu.Lock()
	dropped, restored := p.roster.passed(address)
	var closing []*connection
	for c, member := range p.connections {
		if slices.Contains(dropped, member) {
			closing = append(closing, c)
		}
	}
	p.mu.Unlock()

	for _, c := range closing {
		_ = c.Close()
	}
	for _, member := range dropped {
		logger.Error(nil, "Avoiding an etcd member that does not answer reads while another does", "member", member)
	}
	if restored {
		logger.Info("Using an etcd member again", "member", address)
	}
}

// Ready fails until every member has passed a check or is avoided. Before
// that, a write could go to a member that was already failing at start-up.
func (p *Pool) Ready() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if untried := p.roster.untried(); len(untried) > 0 {
		return fmt.Errorf("waiting for the first answer from the etcd members %v", untried)
	}
	return nil
}

// AvoidsAny says whether a member is out of use.
func (p *Pool) AvoidsAny() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.ContainsFunc(slices.Collect(maps.Values(p.roster)), func(m *member) bool { return m.avoided })
}

// Dialer returns a dialer that connects through dial, and only to members in use.
//
// It keeps trying for as long as its context allows. After each failure gRPC waits
// longer, up to two minutes, and a client would be that late to use a member again.
func (p *Pool) Dialer(dial utilnet.DialFunc) utilnet.DialFunc {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		for {
			err := errAvoided
			if p.inUse(address) {
				var conn net.Conn
				if conn, err = dial(ctx, network, address); err == nil {
					if conn, err = p.track(conn, address); err == nil {
						return conn, nil
					}
				}
			}
			select {
			case <-ctx.Done():
				return nil, err
			case <-time.After(redialPeriod):
			}
		}
	}
}

func (p *Pool) inUse(address string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.roster.inUse(address)
}

// track adds a connection to the Pool. It asks again whether the member is in use, since that may have changed during the dial.
func (p *Pool) track(conn net.Conn, address string) (net.Conn, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.roster.inUse(address) {
		return nil, errors.Join(errAvoided, conn.Close())
	}
	c := &connection{Conn: conn, pool: p}
	p.connections[c] = address
	return c, nil
}

// connection leaves its Pool when it is closed.
type connection struct {
	net.Conn
	pool *Pool
}

func (c *connection) Close() error {
	c.pool.mu.Lock()
	delete(c.pool.connections, c)
	c.pool.mu.Unlock()
	return c.Conn.Close()
}
