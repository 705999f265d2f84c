//go:build e2e

package dns

import (
	"context"
	"fmt"
	"net"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"

	dnsprovider "github.com/peer-apiserver/peer-apiserver/internal/provider/dns"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func readFile(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	framework.Must(t, err)
	return string(data)
}

func secretIn(t *testing.T, keyFile string) string {
	t.Helper()
	return regexp.MustCompile(`secret "(.*)"`).FindStringSubmatch(readFile(t, keyFile))[1]
}

func TestDNSFailuresNameTheirCause(t *testing.T) {
	t.Parallel()
	bind := framework.StartBIND(t, framework.BINDOptions{})
	goodKey := readFile(t, bind.KeyFile)
	keyFile := framework.WriteFile(t, "peers.key", goodKey)
	s := site{framework.StartServer(t, framework.ServerOptions{ProviderConfig: framework.DNSProvider(bind.Address(), keyFile, 1), Flags: []string{"--v=4"}})}
	s.createPeer(t, "db-1", "192.0.2.1")
	s.createBinding(t, "db")
	s.awaitReady(t, "db")

	useKey := func(text string) func() {
		return func() { framework.Must(t, os.Rename(framework.WriteFile(t, "new.key", text), keyFile)) }
	}
	newKey := func(name, algorithm string) func() {
		return useKey(readFile(t, framework.NewTSIGKey(t, name, algorithm)))
	}
	for i, test := range []struct {
		cause, repair func()
		want          string
	}{
		{newKey("peers", "hmac-sha256"), useKey(goodKey), "has another secret for the key peers (hmac-sha256)"},
		{newKey("stranger", "hmac-sha256"), useKey(goodKey), "does not know the key stranger"},
		{newKey("peers", "hmac-sha512"), useKey(goodKey), "does not know the key peers (hmac-sha512)"},
		{useKey(readFile(t, bind.ReaderKeyFile)), useKey(goodKey), "refused the update"},
		{useKey(strings.Replace(goodKey, "secret", "", 1)), useKey("\ufeff# new\n" + strings.ReplaceAll(goodKey, "\n", "\r\n")), `line 3: expected "secret"`},
		{func() { bind.Kill(t) }, func() { bind.Start(t) }, bind.Address() + " cannot be reached: connection refused"},
		{func() { bind.Freeze(t) }, func() { bind.Resume(t) }, bind.Address() + " did not answer: i/o timeout"},
	} {
		test.cause()
		s.patchPeer(t, "db-1", fmt.Sprintf(`{"weight": %d}`, i+2))
		s.awaitCondition(t, "db", v1alpha1.ConditionProgrammed, v1alpha1.ReasonProviderError, test.want)
		test.repair()
		s.awaitReady(t, "db")
		framework.Must(t, bind.Answers(t.Context(), "_http._tcp."+db, dns.TypeSRV, fmt.Sprintf("0 %d 8080 db-1.%s", i+2, dbName)))
	}
	if text := s.Log() + s.Kubectl(t, "get", "events,lbbindings,lbproviders", "-A", "-o", "yaml"); strings.Contains(text, secretIn(t, bind.KeyFile)) {
		t.Error("the secret is in the log or in an object")
	}
}

// startSkewingRelay passes requests to BIND, signed again as by a machine whose clock is slow, and returns its address.
func startSkewingRelay(t *testing.T, bind *framework.BIND, slowBy time.Duration) string {
	t.Helper()
	listener, err := net.Listen("tcp", framework.HostPort(framework.Loopback, framework.FreePort()))
	framework.Must(t, err)
	client := dns.Client{Net: "tcp", TsigSecret: map[string]string{"peers.": secretIn(t, bind.KeyFile)}}
	relay := &dns.Server{Listener: listener, Handler: dns.HandlerFunc(func(w dns.ResponseWriter, request *dns.Msg) {
		request.IsTsig().TimeSigned -= uint64(slowBy.Seconds())
		// BIND's rejection comes with an error, and is what the relay is for.
		if reply, _, _ := client.Exchange(request, bind.Address()); reply != nil {
			_ = w.WriteMsg(reply)
		}
	})}
	go func() { _ = relay.ActivateAndServe() }()
	t.Cleanup(func() { _ = relay.Shutdown() })
	return listener.Addr().String()
}

func TestDNSASkewedClockIsNamed(t *testing.T) {
	t.Parallel()
	bind := framework.StartBIND(t, framework.BINDOptions{})
	s := site{framework.StartServer(t, framework.ServerOptions{ProviderConfig: framework.DNSProvider(startSkewingRelay(t, bind, time.Hour), bind.KeyFile, 1)})}
	s.createBinding(t, "db")
	s.awaitCondition(t, "db", v1alpha1.ConditionProgrammed, v1alpha1.ReasonProviderError, "has a clock that is 60 minutes ahead of this machine's (BADTIME)")
}

func TestDNSAWrongZoneIsNamed(t *testing.T) {
	t.Parallel()
	bind := framework.StartBIND(t, framework.BINDOptions{})
	for zone, want := range map[string]string{
		"elsewhere.test":          "it must serve the zone elsewhere.test",
		"inner." + framework.Zone: "is not authoritative for a zone named inner.example.test",
	} {
		p, err := dnsprovider.New(dnsprovider.Config{Server: bind.Address(), Zone: zone, TSIGKeyFile: bind.KeyFile})
		framework.Must(t, err)
		_, err = p.Ensure(t.Context(), request(1))
		framework.Must(t, framework.HasText(fmt.Sprint(err), want))
	}
}

func TestDNSTheEndOfAnOutageIsReported(t *testing.T) {
	t.Parallel()
	bind := framework.StartBIND(t, framework.BINDOptions{})
	p, r := newProvider(t, bind), request(1)
	// Stand in for the server, so as to know when the provider has seen that it is down.
	bind.Kill(t)
	broken, err := net.Listen("tcp", bind.Address())
	framework.Must(t, err)
	hangUp := func() {
		framework.Must(t, broken.(*net.TCPListener).SetDeadline(time.Now().Add(framework.Timeout)))
		conn, err := broken.Accept()
		framework.Must(t, err)
		framework.Must(t, conn.Close())
	}
	ctx, cancel := context.WithTimeout(t.Context(), framework.Timeout)
	defer cancel()
	changed := make(chan provider.Ref, 1)
	go p.(provider.Watcher).Watch(ctx, func(ref provider.Ref) { changed <- ref })
	go func() { _, _ = p.Ensure(ctx, r) }()
	hangUp() // on Ensure
	hangUp() // on Watch
	framework.Must(t, broken.Close())

	bind.Start(t)
	select {
	case ref := <-changed:
		if ref != r.Ref {
			t.Errorf("got %+v, want %+v", ref, r.Ref)
		}
	case <-ctx.Done():
		t.Error("the balancer was not reported")
	}
}
