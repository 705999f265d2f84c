package beat

import (
	"bytes"
	"errors"
	"net"
	"net/netip"
	"reflect"
	"sync/atomic"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/announce/rule"
)

var (
	key    = bytes.Repeat([]byte{7}, 32)
	status = rule.Status{Drained: true, Updating: true, Exiting: true, Version: rule.Version{Term: 3, Sequence: 9}, Claims: map[netip.Addr]rule.Claim{
		netip.MustParseAddr("192.0.2.100"): rule.Holding, netip.MustParseAddr("2001:db8::100"): rule.Standby,
	}}
	sample = message{sender: "lb1", mark: mark{1, 2}, echo: mark{3, 4}, status: status}
)

func keyOfLB1(sender string) []byte {
	if sender == "lb1" {
		return key
	}
	return nil
}

func TestFormatIsFixed(t *testing.T) {
	m := sample
	m.status.Claims = map[netip.Addr]rule.Claim{netip.MustParseAddr("192.0.2.100"): rule.Holding}
	number := func(n byte) string { return "\x00\x00\x00\x00\x00\x00\x00" + string(n) }
	want := "\x01\x03lb1" + number(1) + number(2) + number(3) + number(4) + "\x07" + number(3) + number(9) + "\x04\x03\xc0\x00\x02\x64"
	if got := m.seal(key); string(got) != want+string(sign(key, []byte(want))) {
		t.Errorf("got %q, want %q and its signature", got, want)
	}
}

func TestOnlyAnUntouchedHeartbeatIsRead(t *testing.T) {
	packet := sample.seal(key)
	if got, err := unseal(packet, keyOfLB1); err != nil || !reflect.DeepEqual(got, sample) {
		t.Fatalf("got %+v, %v", got, err)
	}
	stranger := sample
	stranger.sender = "lb9"
	bad := [][]byte{sample.seal(bytes.Repeat([]byte{8}, 32)), sample.seal(nil), stranger.seal(key), stranger.seal(nil)}
	for i := range packet {
		changed := bytes.Clone(packet)
		changed[i] ^= 1
		bad = append(bad, changed, packet[:i])
	}
	for _, packet := range bad {
		if _, err := unseal(packet, keyOfLB1); err == nil {
			t.Errorf("read %q", packet)
		}
	}
}

// FuzzUnseal signs its input, so that it gets past the signature.
func FuzzUnseal(f *testing.F) {
	packet := sample.seal(key)
	f.Add(packet[:len(packet)-32])
	f.Add(packet[:len(packet)-33])
	f.Add([]byte("\x01\x03lb1"))
	f.Fuzz(func(t *testing.T, content []byte) {
		if _, err := unseal(content, keyOfLB1); err == nil {
			t.Fatal("read a heartbeat with no signature")
		}
		m, err := unseal(append(bytes.Clone(content), sign(key, content)...), keyOfLB1)
		if err != nil {
			return
		}
		if again, err := unseal(m.seal(key), keyOfLB1); err != nil || !reflect.DeepEqual(again, m) {
			t.Errorf("%+v comes back as %+v, %v", m, again, err)
		}
	})
}

func TestOnlyNewHeartbeatsAreAccepted(t *testing.T) {
	now := time.Unix(1e9, 0)
	a, b := newSession(now), newSession(now)
	expect := func(what string, to *session, m message, want error) {
		t.Helper()
		if err := to.accept(now, &m); !errors.Is(err, want) {
			t.Errorf("%s: got %v, want %v", what, err, want)
		}
		now = now.Add(20 * time.Millisecond)
	}
	greet := func(from, to *session) {
		t.Helper()
		hello := from.next(now, "", status)
		expect("a first heartbeat", to, hello, errOutdated)
		reply, _ := to.reply(now, &hello, "", status)
		if _, again := to.reply(now, &hello, "", status); again {
			t.Error("a flood gets a reply each")
		}
		expect("the reply", from, reply, nil)
		expect("the answer to the reply", to, from.next(now, "", status), nil)
	}
	greet(a, b)
	first, second := a.next(now, "", status), a.next(now, "", status)
	expect("the later of two", b, second, nil)
	expect("the earlier of two", b, first, errRepeated)
	expect("a replay", b, second, errRepeated)

	heldBack := a.next(now, "", status)
	a = newSession(now)
	greet(a, b)
	expect("one from before the sender's restart", b, heldBack, errRepeated)

	heldBack = a.next(now, "", status)
	now = now.Add(maxEchoAge)
	expect("one that was held back", b, heldBack, errOutdated)
	greet(a, b)
	expect("one from before the receiver's restart", newSession(now), a.next(now, "", status), errOutdated)
}

func TestHostsHearEachOtherAmidJunk(t *testing.T) {
	var rejected atomic.Int32
	start := func() (*Exchange, netip.AddrPort, chan Heartbeat) {
		heard := make(chan Heartbeat, 1000)
		e, err := Listen("127.0.0.1:0", func(h Heartbeat) { heard <- h }, func() { rejected.Add(1) })
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(e.Close)
		return e, e.listener.LocalAddr().(*net.UDPAddr).AddrPort(), heard
	}
	a, aAddress, _ := start()
	b, bAddress, heard := start()
	if err := errors.Join(a.SetPeers("a", []Peer{{"b", bAddress, key}}), b.SetPeers("b", []Peer{{"a", aAddress, key}})); err != nil {
		t.Fatal(err)
	}
	reflected := message{sender: "b", status: status}
	junk := [][]byte{{}, []byte("hello"), reflected.seal(key)}
	for _, packet := range junk {
		if _, err := a.listener.WriteTo(packet, net.UDPAddrFromAddrPort(bAddress)); err != nil {
			t.Fatal(err)
		}
	}
	// The most addresses that a pool gives out fit into one datagram.
	full := rule.Status{Claims: map[netip.Addr]rule.Claim{}}
	for ip := netip.MustParseAddr("2001:db8::1"); len(full.Claims) < 1024; ip = ip.Next() {
		full.Claims[ip] = rule.Holding
	}
	for range 600 {
		b.Send(status, nil)
		a.Send(full, []string{"b"})
		select {
		case got := <-heard:
			if !reflect.DeepEqual(got, Heartbeat{"a", full}) || int(rejected.Load()) <= len(junk) {
				t.Errorf("heard %d claims from %q, after %d rejections", len(got.Status.Claims), got.From, rejected.Load())
			}
			return
		case <-time.After(50 * time.Millisecond):
		}
	}
	t.Error("no heartbeat arrived")
}
