package haproxy

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

var update = flag.Bool("update", false, "rewrite the golden files")

var (
	epoch       = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	testHost, _ = hostlb.NewHost("192.0.2.100", []netip.Prefix{netip.MustParsePrefix("2001:db8::/32")})
)

func backend(name, address string) provider.Backend {
	return provider.Backend{
		Name: name, State: provider.BackendReady, Weight: 1, Addresses: []netip.Addr{netip.MustParseAddr(address)},
		Ports: []v1alpha1.PeerPort{{Name: "pg", Port: 5432, Protocol: v1alpha1.ProtocolTCP}, {Name: "health", Port: 8008, Protocol: v1alpha1.ProtocolTCP}},
	}
}

// healthy returns a balancer with two Ready backends, after a change.
func healthy(change func(*provider.Request)) *provider.Request {
	request := &provider.Request{Balancer: provider.Balancer{
		Ref:      provider.Ref{ID: "id", Namespace: "default", Name: "db"},
		Spec:     provider.Spec{Listeners: []provider.Listener{{Name: "pg", Port: 15432, Protocol: v1alpha1.ProtocolTCP}}},
		Backends: []provider.Backend{backend("a", "192.0.2.1"), backend("b", "192.0.2.2")},
	}}
	if change != nil {
		change(request)
	}
	return request
}

func checkSpec(spec provider.Spec) error {
	return errors.Join(testHost.Check(spec), new(driver).Check(spec))
}

// mustBuild returns what a balancer becomes after a request. For a new balancer, old is nil.
func mustBuild(t testing.TB, old *balancer, request *provider.Request, now time.Time) *balancer {
	t.Helper()
	if err := checkSpec(request.Spec); err != nil {
		t.Fatal(err)
	}
	var before *hostlb.Balancer
	if old != nil {
		before = old.Base()
	}
	b, err := newBalancer(testHost.Next(before, request, now), old)
	if err != nil {
		t.Fatal(err)
	}
	return b
}

func TestConfigurationMatchesGoldenFiles(t *testing.T) {
	ca, err := os.ReadFile("testdata/ca.crt")
	if err != nil {
		t.Fatal(err)
	}
	for name, change := range map[string]func(*provider.Request){
		"plain": nil,
		"empty": func(r *provider.Request) { r.Backends = nil },
		"settings": func(r *provider.Request) {
			r.Spec.Listeners = append(r.Spec.Listeners, provider.Listener{Name: "other", Port: 80, Protocol: v1alpha1.ProtocolTCP, TargetPort: new(intstr.FromInt32(8080))})
			r.Spec.Addresses = []netip.Addr{netip.MustParseAddr("192.0.2.100"), netip.MustParseAddr("2001:db8::100")}
			r.Spec.SourceRanges = []netip.Prefix{netip.MustParsePrefix("::ffff:198.51.100.7/120"), netip.MustParsePrefix("2001:db8::/48")}
			r.Spec.Algorithm, r.Spec.ProxyProtocol, r.Spec.IdleTimeoutSeconds = v1alpha1.AlgorithmLeastConnections, new(true), new(int32(600))
			r.Spec.HealthCheck = &v1alpha1.Probe{}
			r.Backends[0].Weight, r.Backends[1].State = 256, provider.BackendDraining
			r.Backends = append(r.Backends, backend("c", "2001:db8::3"))
		},
		"https": func(r *provider.Request) {
			r.Spec.HealthCheck = &v1alpha1.Probe{PeriodSeconds: 2, TimeoutSeconds: 3, FailureThreshold: 4, SuccessThreshold: 5, HTTPGet: &v1alpha1.HTTPGetAction{
				Port: new(intstr.FromString("health")), Path: "/readyz?x=%20", Scheme: v1alpha1.URISchemeHTTPS, CABundle: ca, ServerName: "DB.example",
				HTTPHeaders: []v1alpha1.HTTPHeader{{Name: "X-Text", Value: `"a" # ${B} %[src]`}},
			}}
		},
		"standby-limit": func(r *provider.Request) {
			r.Spec.BackupSelector, r.Spec.MaxConnectionsPerBackend, r.Backends[1].Standby = &metav1.LabelSelector{}, new(int32(90)), true
		},
		"exchange": func(r *provider.Request) {
			r.Spec.HealthCheck = &v1alpha1.Probe{TCPSocket: &v1alpha1.TCPSocketAction{Send: "ROLE\r\n", Expect: "a.*"}}
		},
		"grpc-affinity": func(r *provider.Request) {
			r.Spec.SessionAffinity = v1alpha1.SessionAffinityClientIP
			r.Spec.HealthCheck = &v1alpha1.Probe{GRPC: &v1alpha1.GRPCAction{Service: "db"}}
		},
	} {
		t.Run(name, func(t *testing.T) {
			b := mustBuild(t, nil, healthy(change), epoch)
			got, includes := balancers{b.ID: b}.render(), b.includes()
			for _, file := range slices.Sorted(maps.Keys(includes)) {
				got = fmt.Appendf(got, "\n==> %s\n%s", file, includes[file])
			}
			golden := filepath.Join("testdata", name+".golden")
			if *update {
				if err := os.WriteFile(golden, got, 0o644); err != nil {
					t.Fatal(err)
				}
			}
			want, err := os.ReadFile(golden)
			if diff := cmp.Diff(string(want), string(got)); err != nil || diff != "" {
				t.Errorf("%v; run with -update if this is intended (-want +got):\n%s", err, diff)
			}
		})
	}
}

func TestOnlyWhatNeedsAReloadChangesTheFingerprint(t *testing.T) {
	after := func(change func(*provider.Request)) string {
		return fingerprint(balancers{"id": mustBuild(t, nil, healthy(change), epoch)})
	}
	for name, test := range map[string]struct {
		change func(*provider.Request)
		reload bool
	}{
		"membership":     {func(r *provider.Request) { r.Backends = nil }, false},
		"weight":         {func(r *provider.Request) { r.Backends[0].Weight = 9 }, false},
		"drain":          {func(r *provider.Request) { r.Backends[0].State = provider.BackendDraining }, false},
		"drain timeout":  {func(r *provider.Request) { r.Spec.DrainTimeoutSeconds = new(int32(1)) }, false},
		"target port":    {func(r *provider.Request) { r.Spec.Listeners[0].TargetPort = new(intstr.FromInt32(1)) }, false},
		"source ranges":  {func(r *provider.Request) { r.Spec.SourceRanges = []netip.Prefix{netip.MustParsePrefix("::/0")} }, false},
		"port":           {func(r *provider.Request) { r.Spec.Listeners[0].Port++ }, true},
		"algorithm":      {func(r *provider.Request) { r.Spec.Algorithm = v1alpha1.AlgorithmLeastConnections }, true},
		"PROXY protocol": {func(r *provider.Request) { r.Spec.ProxyProtocol = new(true) }, true},
		"health check":   {func(r *provider.Request) { r.Spec.HealthCheck = &v1alpha1.Probe{} }, true},
		"idle timeout":   {func(r *provider.Request) { r.Spec.IdleTimeoutSeconds = new(int32(1)) }, true},
	} {
		if got := after(test.change) != after(nil); got != test.reload {
			t.Errorf("%s: takes a reload = %v, want %v", name, got, test.reload)
		}
	}
}

// FuzzTextNeverBecomesSyntax checks the output against a grammar with no room for a
// second line or command. test/e2e/haproxy puts the same question to HAProxy.
func FuzzTextNeverBecomesSyntax(f *testing.F) {
	for _, text := range []string{"a", "a b", "a;b", "a\nb", `a\`, `"'`, "#", "${A}", "%[src]", "<<", "a/b", "é\x00"} {
		f.Add(text, text, "X", "v", "")
		f.Add("a", "/", text, "v", "")
		f.Add("a", "/", "X", text, "")
		f.Add("a", "/", "X", "v", text)
	}
	const name = `[\w.-]+:[0-9]+/[\w.-]*:[0-9a-f]{8}`
	command := regexp.MustCompile(`^(add server ` + name + `( [\w.:-]+)+|enable health ` + name + `|set server ` + name + ` (state ready|state drain|health down))$`)
	line := regexp.MustCompile(`^(listen|   )( ([\w.:/=?&,%!{}-]|\\x[0-9a-f]{2})+)+\n$`)
	plain := strings.Count(mustBuild(f, nil, healthy(func(r *provider.Request) {
		r.Spec.HealthCheck = &v1alpha1.Probe{HTTPGet: &v1alpha1.HTTPGetAction{}}
	}), epoch).sections(), "\n")

	f.Fuzz(func(t *testing.T, text, path, header, value, serverName string) {
		request := healthy(func(r *provider.Request) {
			r.ID, r.Backends[0].Name = "id"+text, text
			r.Spec.HealthCheck = &v1alpha1.Probe{HTTPGet: &v1alpha1.HTTPGetAction{
				Scheme: v1alpha1.URISchemeHTTPS, Path: path, ServerName: serverName, HTTPHeaders: []v1alpha1.HTTPHeader{{Name: header, Value: value}},
			}}
		})
		if checkSpec(request.Spec) != nil {
			return
		}
		b := mustBuild(t, nil, request, epoch)
		for _, got := range slices.Concat(serverSteps(b, nil)...) {
			if !command.MatchString(got) {
				t.Errorf("command %q", got)
			}
		}
		constants := strings.NewReplacer(logChecks, "", peerHost, "host", expectGoodAnswer[0], "expect", expectGoodAnswer[1], "expect")
		for got := range strings.Lines(constants.Replace(b.sections())) {
			if !line.MatchString(got) {
				t.Errorf("line %q", got)
			}
		}
		if got := strings.Count(b.sections(), "\n"); got != plain-len(b.Skipped) {
			t.Errorf("%d lines, want %d:\n%s", got, plain-len(b.Skipped), b.sections())
		}
	})
}

func (b *balancer) sections() string { return string(b.appendSections(nil)) }
