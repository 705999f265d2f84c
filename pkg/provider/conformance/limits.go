package conformance

// This file has the rules of Config.ConnectionLimits.

import (
	"bufio"
	"errors"
	"net"
	"os"
	"strings"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func (f *fixture) limitedRequest(limit int32, backends ...provider.Backend) provider.Request {
	request := f.request(backends...)
	request.Spec.MaxConnectionsPerBackend = &limit
	return request
}

// connectWaiting opens a connection, and checks that the balancer neither passes it on nor closes it.
func (f *fixture) connectWaiting(request provider.Request) *client {
	f.Helper()
	conn, err := net.DialTimeout("tcp", f.address(request).String(), waitTimeout)
	if err != nil {
		f.Fatal(err)
	}
	c := &client{conn: conn.(*net.TCPConn), reader: bufio.NewReader(conn)}
	f.Cleanup(c.close)
	f.expectWaiting(c)
	return c
}

func (f *fixture) expectWaiting(c *client) {
	f.Helper()
	if line, err := c.readLine(3 * knockTimeout); !errors.Is(err, os.ErrDeadlineExceeded) {
		f.Fatalf("a client beyond the limit read %q, %v; want it to wait", line, err)
	}
}

// expectServed waits until a waiting client reaches this backend.
func (f *fixture) expectServed(c *client, want string) {
	f.Helper()
	greeting, err := c.readLine(waitTimeout)
	if c.backend, _, _ = strings.Cut(greeting, " "); c.backend != want {
		f.Fatalf("a waiting client read %q, %v; want it to reach %s", greeting, err, want)
	}
}

func connectionLimit(f *fixture) {
	heavy := f.backend("a")
	heavy.Weight = 100
	request := f.limitedRequest(2, heavy, f.backend("b"))
	f.ensure(request)
	open := map[string][]*client{}
	for range 4 {
		c := f.connect(source(0), f.address(request))
		open[c.backend] = append(open[c.backend], c)
	}
	if len(open["a"]) != 2 {
		f.Fatalf("a has %d of 4 connections, and its limit is 2", len(open["a"]))
	}

	first, second := f.connectWaiting(request), f.connectWaiting(request)
	open["b"][0].close()
	f.expectServed(first, "b")
	f.expectWaiting(second)
	open["a"][0].close()
	f.expectServed(second, "a")
}

func connectionLimitWaitEnds(f *fixture) {
	request := f.limitedRequest(1, f.backend("a"))
	f.ensure(request)
	served := f.connect(source(0), f.address(request))
	start := time.Now()
	f.expectClosed(f.connectWaiting(request))
	if waited := time.Since(start); waited < provider.QueueTimeout-time.Second {
		f.Errorf("a client was closed after %s, and should wait for %s", waited, provider.QueueTimeout)
	}
	f.expectOpen(served)
}

func connectionLimitChanges(f *fixture) {
	request := f.limitedRequest(2, f.backend("a"))
	f.ensure(request)
	address := f.address(request)
	oldest := f.connect(source(0), address)

	f.Log("a connection from before a change of spec still counts")
	f.changeSpec(&request, longerIdleTimeout)
	f.connect(source(0), address)
	waiting := f.connectWaiting(request)
	oldest.close()
	f.expectServed(waiting, "a")

	f.Log("a higher limit lets waiting clients in")
	waiting = f.connectWaiting(request)
	f.changeSpec(&request, func(spec *provider.Spec) { spec.MaxConnectionsPerBackend = new(int32(3)) })
	f.expectServed(waiting, "a")

	f.Log("a new backend has the same limit, also after a resync")
	request.Backends, request.Resync = []provider.Backend{request.Backends[0], f.backend("b")}, true
	f.ensure(request)
	for range 3 {
		if c := f.connect(source(0), address); c.backend != "b" {
			f.Fatalf("a client reached %s, which is full", c.backend)
		}
	}
	f.connectWaiting(request).close()

	f.changeSpec(&request, func(spec *provider.Spec) { spec.MaxConnectionsPerBackend = nil })
	f.expectTargets(request, "a", "b")
	f.expectOpen(waiting)
}

func connectionLimitWithStandby(f *fixture) {
	request := withStandbys(f.limitedRequest(1, f.backend("a"), asStandby(f.backend("b"))))
	f.ensure(request)
	served := f.connect(source(0), f.address(request))
	// A backend that is only full keeps the standby idle.
	waiting := f.connectWaiting(request)
	served.close()
	f.expectServed(waiting, "a")

	waiting = f.connectWaiting(request)
	f.setBackends(request, inState(provider.BackendDraining, request.Backends[0]), request.Backends[1])
	f.expectServed(waiting, "b")
}

func waitingClientFollowsChecks(f *fixture) {
	active, standby := f.checkedBackend("a", passes), f.checkedBackend("b", passes)
	request := withStandbys(f.limitedRequest(1, active.Backend, asStandby(standby.Backend)))
	request.Spec.HealthCheck = httpCheck(1)
	f.ensure(request)
	f.expectTargets(request, "a")
	f.connect(source(0), f.address(request))
	waiting := f.connectWaiting(request)
	active.set(fails)
	f.expectServed(waiting, "b")
}

func waitingClientsFollowChanges(f *fixture) {
	a, b := f.backend("a"), f.backend("b")
	request := f.limitedRequest(1, a, inState(provider.BackendNotReady, b))
	f.ensure(request)
	f.connect(source(0), f.address(request))
	waiting := f.connectWaiting(request)
	f.setBackends(request, a, b)
	f.expectServed(waiting, "b")
}
