package heartbeat

import (
	"fmt"
	"net"
	"slices"
	"testing"
	"time"
)

func TestChoiceOfAFurtherLink(t *testing.T) {
	now := time.Now()
	waiting := func(server int, d time.Duration) *link {
		return &link{server: server, dialed: true, waitingSince: now.Add(-d)}
	}
	lone := func(r *routes) { r.servers, r.onlyReplica = r.servers[:1], true }
	balanced := func(r *routes, last time.Duration) {
		r.servers, r.lastAnswer = r.servers[:1], now.Add(-10*time.Second)
		r.links = []*link{waiting(0, 9*time.Second), waiting(0, 8*time.Second), waiting(0, last)}
	}
	// Each case starts with three servers, and a link to the first that is half a second late.
	for name, test := range map[string]struct {
		change func(*routes)
		want   string
	}{
		"overdue":               {func(*routes) {}, "server 1"},
		"no link":               {func(r *routes) { r.links = nil }, "server 0"},
		"nothing owed":          {func(r *routes) { r.links[0].waitingSince = time.Time{} }, "none"},
		"a slow link":           {func(r *routes) { r.roundTrip = 400 * time.Millisecond }, "none"},
		"a long lease":          {func(r *routes) { r.duration = time.Minute }, "none"},
		"the next has failed":   {func(r *routes) { r.servers[1].retryAt = now.Add(1) }, "server 2"},
		"the next is under way": {func(r *routes) { r.links = append(r.links, waiting(1, time.Millisecond)) }, "none"},
		"the next is late too":  {func(r *routes) { r.links = append(r.links, waiting(1, time.Second)) }, "server 2"},
		"all have a queue": {func(r *routes) {
			r.links = []*link{waiting(0, time.Minute), waiting(1, time.Minute), waiting(2, time.Minute)}
		}, "none"},
		"one never connected": {func(r *routes) {
			r.links = []*link{waiting(0, time.Minute), waiting(1, time.Minute), waiting(2, time.Minute)}
			r.links[1].dialed = false
		}, "server 1 for link 1"},
		"a dead path, and the others are down": {func(r *routes) {
			r.links[0].unacknowledged, r.servers[1].retryAt, r.servers[2].retryAt = true, now.Add(1), now.Add(1)
		}, "server 0"},
		"a dead path, and another is untried": {func(r *routes) { r.links[0].unacknowledged = true }, "server 1"},
		"one URL":                             {func(r *routes) { r.servers = r.servers[:1] }, "server 0"},
		"a lone server":                       {lone, "none"},
		"a dead path to it":                   {func(r *routes) { lone(r); r.links[0].unacknowledged = true }, "server 0"},
		"a dial to it is under way":           {func(r *routes) { lone(r); r.links[0].dialed = false }, "none"},
		"a balancer, lately tried":            {func(r *routes) { balanced(r, 4*time.Second) }, "none"},
		"a balancer, tried long ago":          {func(r *routes) { balanced(r, 6*time.Second) }, "server 0 for link 2"},
	} {
		r := &routes{links: []*link{waiting(0, 500*time.Millisecond)}, servers: make([]backoff, 3), duration: shortLease}
		test.change(r)
		got := "none"
		if server, replace, ok := r.choose(0, now); replace != nil {
			got = fmt.Sprintf("server %d for link %d", server, slices.Index(r.links, replace))
		} else if ok {
			got = fmt.Sprint("server ", server)
		}
		if got != test.want {
			t.Errorf("%s: got %s, want %s", name, got, test.want)
		}
	}
}

func TestOnlyAQueuedHandshakeAtALoneServerNeedsNoWatching(t *testing.T) {
	for name, test := range map[string]struct {
		change func(*routes)
		want   bool
	}{
		"queued":                      {func(*routes) {}, true},
		"another replica may be free": {func(r *routes) { r.onlyReplica = false }, false},
		"the dial may be lost":        {func(r *routes) { r.links[0].dialed = false }, false},
		"a connection may be dead":    {func(r *routes) { r.links = append(r.links, &link{dialed: true, conn: &net.TCPConn{}}) }, false},
	} {
		r := &routes{onlyReplica: true, links: []*link{{dialed: true}}}
		if test.change(r); r.onlyAwaitsHandshakes() != test.want {
			t.Errorf("%s: got %v", name, !test.want)
		}
	}
}
