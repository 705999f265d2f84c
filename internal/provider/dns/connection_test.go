package dns

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// faultyServer returns a provider whose server has an empty zone, and lets spoil change each reply before it is signed with secret.
func faultyServer(t *testing.T, secret string, spoil func(dns.ResponseWriter, *dns.Msg)) *Provider {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	started := make(chan struct{})
	server := &dns.Server{
		Listener: listener, TsigSecret: map[string]string{"peers.": secret}, NotifyStartedFunc: func() { close(started) },
		MsgAcceptFunc: func(dns.Header) dns.MsgAcceptAction { return dns.MsgAccept },
		Handler: dns.HandlerFunc(func(w dns.ResponseWriter, request *dns.Msg) {
			if request.Opcode != dns.OpcodeQuery {
				t.Errorf("an update followed a failed read:\n%v", request)
			}
			reply := new(dns.Msg).SetRcode(request, dns.RcodeNameError).SetTsig("peers.", dns.HmacSHA256, 300, time.Now().Unix())
			reply.Authoritative = true
			spoil(w, reply)
			_ = w.WriteMsg(reply)
		}),
	}
	go func() { _ = server.ActivateAndServe() }()
	<-started
	t.Cleanup(func() { _ = server.Shutdown() })
	p, err := New(testConfig(t, listener.Addr().String()))
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func TestAFailedReadIsNeverAnEmptyZone(t *testing.T) {
	balancer, intact := testBalancer(readyBackend("a", 1)), func(dns.ResponseWriter, *dns.Msg) {}
	if _, err := faultyServer(t, testSecret, intact).Get(t.Context(), balancer); !errors.Is(err, provider.ErrNotFound) {
		t.Fatalf("with no fault: %v", err)
	}
	spoiled := func(spoil func(*dns.Msg)) *Provider {
		return faultyServer(t, testSecret, func(_ dns.ResponseWriter, reply *dns.Msg) { spoil(reply) })
	}
	for want, p := range map[string]*Provider{
		"NXDOMAIN without a signature":       spoiled(func(m *dns.Msg) { m.Extra = nil }),
		"is not authoritative":               spoiled(func(m *dns.Msg) { m.Authoritative = false }),
		"truncated":                          spoiled(func(m *dns.Msg) { m.Truncated = true }),
		"failed a query (SERVFAIL)":          spoiled(func(m *dns.Msg) { m.Rcode = dns.RcodeServerFailure }),
		"refused a query":                    spoiled(func(m *dns.Msg) { m.Rcode = dns.RcodeRefused }),
		"60 minutes behind this machine's":   spoiled(func(m *dns.Msg) { m.IsTsig().TimeSigned -= 3600 }),
		"fails the check with the key peers": faultyServer(t, "b3RoZXI=", intact),
		"it closed the connection":           faultyServer(t, testSecret, func(w dns.ResponseWriter, _ *dns.Msg) { _ = w.Close() }),
	} {
		_, getErr := p.Get(t.Context(), balancer)
		_, ensureErr := p.Ensure(t.Context(), provider.Request{Balancer: balancer})
		for _, err := range []error{getErr, ensureErr, p.Delete(t.Context(), balancer)} {
			if !strings.Contains(fmt.Sprint(err), want) {
				t.Errorf("got %v, want %q", err, want)
			}
		}
	}
}

func TestACallEndsWithItsContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	p := faultyServer(t, testSecret, func(dns.ResponseWriter, *dns.Msg) {
		cancel()
		<-t.Context().Done()
	})
	if _, err := p.Get(ctx, testBalancer()); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}
