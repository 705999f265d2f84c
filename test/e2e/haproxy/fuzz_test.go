//go:build e2e

package haproxy

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// FuzzHAProxyTakesEveryAcceptedBinding bypasses the API's validation, and so
// tries more than a user could write. HAProxy must load whatever Check accepts, with
// one section, one server and no effect on the neighbour.
func FuzzHAProxyTakesEveryAcceptedBinding(f *testing.F) {
	for i, text := range []string{
		"", "a", "a b", "a;clear counters all", "a\nlisten extra", "a\r\nb", `a\`, `"'`, "#", "${HOME}", "%[src]", "%", "<<", "@1", "a/b", "../a",
		"hdr", "if", "é\x00", strings.Repeat("%", 253), strings.Repeat(" ", 1024),
	} {
		f.Add(text, "/"+strings.ReplaceAll(text, " ", ""), "X-Name", text, "", "192.0.2.0/24", int32(i), uint16(i))
		f.Add("a", "", text, "v", text, "::ffff:192.0.2.1/120", int32(1)<<i, uint16(i*23))
	}
	f.Add("a", "/", "Host", "db.test", "DB.test.", "2001:db8::1/0", int32(2147483), uint16(0b11111101))
	f.Add("a", "/", "Host", "", "192.0.2.1", "0.0.0.0/0", int32(1), uint16(5))
	f.Add("a", "/", "Connection", "keep-alive", "", "::/0", int32(1), uint16(1))

	l := startLocal(f)
	// Under -fuzz several processes run this with the same ports, so each has an address of its own.
	own := []netip.Addr{netip.AddrFrom4([4]byte{127, 2, byte(os.Getpid() >> 8), byte(os.Getpid())})}
	neighbour, _ := newRequest()
	neighbour.ID, neighbour.Spec.Addresses = "bystander", own
	neighbourAddress := netip.AddrPortFrom(own[0], neighbour.Spec.Listeners[0].Port).String()
	backend := framework.StartBackend(f, "neighbour", own[0].String())
	l.ensure(f, neighbour, backendAt(backend.Name, backend.Address, backend.Port))
	// Nothing listens at the backend's port, so no check gets an answer.
	port, target := uint16(framework.FreePort()), framework.FreePort()
	sections := fmt.Sprintf("# name\n%s:%d\nfuzzed:%d\n\n", neighbour.ID, neighbour.Spec.Listeners[0].Port, port)

	f.Fuzz(func(t *testing.T, name, path, header, value, serverName, cidr string, seconds int32, choices uint16) {
		request := provider.Request{Balancer: provider.Balancer{
			Ref:  provider.Ref{ID: "fuzzed", Namespace: name, Name: value},
			Spec: fuzzedSpec(path, header, value, serverName, cidr, seconds, choices),
		}}
		request.Spec.Listeners = []provider.Listener{{Name: name, Port: port, Protocol: v1alpha1.ProtocolTCP}}
		request.Spec.Addresses = own
		if l.Check(t.Context(), request.Spec) != nil {
			return
		}
		// The name goes first into the file, and then through the runtime API.
		l.ensure(t, request, backendAt("before"+name, framework.Loopback, target))
		reloads := l.Reloads(t)
		request.Backends = []provider.Backend{backendAt(name, framework.Loopback, target)}
		status, err := l.Ensure(t.Context(), request)
		framework.Must(t, err)

		if got, want := l.Servers(t), 2-len(status.Skipped); len(got) != want {
			t.Errorf("the servers are %q, want %d", got, want)
		}
		if got := l.Ask(t, "show backend"); got != sections {
			t.Errorf("the sections are %q, want %q", got, sections)
		}
		if l.Reloads(t) != reloads {
			t.Error("a change of backends took a reload")
		}
		_, err = framework.Run(framework.Command{Path: l.config(t).Binary, Args: []string{"-c", "-f", l.File("haproxy.cfg")}}, "")
		framework.Must(t, err)
		framework.Must(t, reaches(neighbourAddress, "neighbour"))
	})
}

func fuzzedSpec(path, header, value, serverName, cidr string, seconds int32, choices uint16) provider.Spec {
	chosen := func(bit int) bool { return choices>>bit&1 == 1 }
	spec := provider.Spec{ProxyProtocol: new(chosen(3)), DrainTimeoutSeconds: new(int32(0))}
	check := &v1alpha1.Probe{PeriodSeconds: seconds, TimeoutSeconds: seconds, FailureThreshold: seconds, SuccessThreshold: seconds}
	if spec.HealthCheck = check; chosen(0) || chosen(8) {
		check.HTTPGet = &v1alpha1.HTTPGetAction{Path: path, ServerName: serverName}
		for range 1 + choices>>12 {
			check.HTTPGet.HTTPHeaders = append(check.HTTPGet.HTTPHeaders, v1alpha1.HTTPHeader{Name: header, Value: value})
		}
		if chosen(2) || serverName != "" {
			check.HTTPGet.Scheme = v1alpha1.URISchemeHTTPS
		}
	} else if chosen(1) {
		check.GRPC = &v1alpha1.GRPCAction{Service: value}
	} else if chosen(2) {
		spec.HealthCheck = nil
	}
	if prefix, err := netip.ParsePrefix(cidr); err == nil {
		spec.SourceRanges = []netip.Prefix{prefix}
	}
	if chosen(4) {
		spec.SessionAffinity = v1alpha1.SessionAffinityClientIP
	} else if chosen(5) {
		spec.Algorithm = v1alpha1.AlgorithmLeastConnections
	}
	if chosen(6) {
		spec.IdleTimeoutSeconds = &seconds
	}
	return spec
}
