package proxy

import (
	"bytes"
	"crypto/rand"
	"io"
	"net"
	"net/netip"
	"slices"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
)

func (f *fixture) observe(backend string) hostlb.Observation {
	f.Helper()
	all, err := f.Observe(f.Context(), f.request.ID)
	must(f, err)
	return all[slices.IndexFunc(all, func(o hostlb.Observation) bool { return o.Backend == backend })]
}

func TestTotalsMoveWhileAConnectionIsOpen(t *testing.T) {
	f := newFixture(t)
	f.ensure(serve(t, "a", func(conn net.Conn) {
		_, _ = io.WriteString(conn, "a")
		_, _ = io.Copy(conn, conn)
	}))
	conn, _ := f.connect()
	var total uint64
	// The large ones are spliced. Each count shows only once that splice has timed out, so the next finds a lost byte.
	for _, size := range []int{5, 4 << 20, 7, 4 << 20} {
		sent, echoed := make([]byte, size), make([]byte, size)
		_, _ = rand.Read(sent)
		go func() { _, _ = conn.Write(sent) }()
		if _, err := io.ReadFull(conn, echoed); err != nil || !bytes.Equal(sent, echoed) {
			t.Fatalf("%d bytes did not come back as they were sent: %v", size, err)
		}
		total += uint64(size)
		eventually(t, "the totals", func() bool {
			got := f.observe("a")
			return got.Open == 1 && got.Totals == hostlb.Totals{Connections: 1, BytesSent: total, BytesReceived: total + 1}
		})
	}
}

func TestAFailedDialCountsAsAnError(t *testing.T) {
	f := newFixture(t)
	f.ensure(backendAt("a", netip.AddrPortFrom(f.address.Addr(), 7481)))
	f.connect()
	if got := f.observe("a"); got.Open != 0 || got.Totals != (hostlb.Totals{Connections: 1, Errors: 1}) {
		t.Errorf("got %+v", got)
	}
}
