package cloud

import (
	"errors"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
	"github.com/peer-apiserver/peer-apiserver/test/recordingcloud"
)

func TestSettingsThatACloudLacksAreRefusedByName(t *testing.T) {
	one := []netip.Addr{netip.MustParseAddr("192.0.2.100")}
	udp := provider.Listener{Name: "dns", Port: 53, Protocol: v1alpha1.ProtocolUDP}
	for _, test := range []struct {
		cloud, want string
		edit        func(*provider.Spec)
	}{
		{"any", "spec.algorithm", func(s *provider.Spec) { s.Algorithm = v1alpha1.AlgorithmRoundRobin }},
		{"any", "spec.proxyProtocol", func(s *provider.Spec) { s.ProxyProtocol = new(true) }},
		{"any", "spec.healthCheck", func(s *provider.Spec) { s.HealthCheck = &v1alpha1.Probe{} }},
		{"any", "spec.idleTimeoutSeconds", func(s *provider.Spec) { s.IdleTimeoutSeconds = new(int32(60)) }},
		{"any", "spec.backupSelector", func(s *provider.Spec) { s.BackupSelector = &metav1.LabelSelector{} }},
		{"any", "spec.maxConnectionsPerBackend", func(s *provider.Spec) { s.MaxConnectionsPerBackend = new(int32(1)) }},
		{"any", "spec.addresses", func(s *provider.Spec) { s.Addresses = slices.Repeat(one, 2) }},
		{"aws", "spec.addresses", func(s *provider.Spec) { s.Addresses = one }},
		{"aws", "spec.sessionAffinity", func(s *provider.Spec) { s.SessionAffinity = v1alpha1.SessionAffinityClientIP }},
		{"aws", "SCTP", func(s *provider.Spec) { s.Listeners[0].Protocol = v1alpha1.ProtocolSCTP }},
		{"aws", "one protocol", func(s *provider.Spec) { s.Listeners = append(s.Listeners, udp) }},
		{"aws", "UDP only with", func(s *provider.Spec) { s.Listeners[0] = udp }},
		{"aws", "node ports", func(s *provider.Spec) { s.Service, s.Listeners[0].TargetPort = &v1alpha1.ServiceOrigin{}, nil }},
	} {
		t.Run(test.cloud+"/"+test.want, func(t *testing.T) {
			f := newFixture(t, Config{})
			f.provider.traits = traitsOf(test.cloud)
			if err := f.provider.Check(t.Context(), f.request.Spec); err != nil {
				t.Fatalf("before the edit: %v", err)
			}
			test.edit(&f.request.Spec)
			_, err := f.provider.Ensure(t.Context(), f.request)
			if refused, ok := errors.AsType[*provider.RefusedError](err); !ok || refused.Reason != v1alpha1.ReasonUnsupported || !strings.Contains(refused.Message, test.want) {
				t.Errorf("got %v, want a refusal that mentions %q", err, test.want)
			}
			f.expectCalls()
		})
	}
}

func TestAWSKeepsItsTypeAndDeletesBothKinds(t *testing.T) {
	f := newFixture(t, Config{})
	f.provider.traits = traitsOf("aws")
	network := f.request.Spec
	network.Parameters = map[string]string{awsTypeKey: awsTypeNLB}
	f.request.Previous = &network
	if _, err := f.provider.Ensure(t.Context(), f.request); err == nil || !strings.Contains(err.Error(), "type of a network balancer") {
		t.Errorf("changing the type: got %v, want a refusal", err)
	}
	if err := f.provider.Delete(t.Context(), f.request.Balancer); err != nil {
		t.Fatal(err)
	}
	f.expectCalls(recordingcloud.Delete, recordingcloud.Delete)
}

func reasons(status provider.Status) map[string]string {
	all := map[string]string{}
	for _, skipped := range status.Skipped {
		all[skipped.Name] = skipped.Reason
	}
	return all
}

func TestUnusableBackendsAreSkippedWithAReason(t *testing.T) {
	f := newFixture(t, Config{RequireProviderID: true})
	f.request.Backends = append(f.request.Backends, backend(3, 6432), backend(4, 5432))
	f.request.Backends[3].ProviderID = ""
	expect(t, "skipped", map[string]string{"db-3": v1alpha1.ReasonPortMismatch, "db-4": v1alpha1.ReasonNoProviderID}, reasons(f.ensure()))
	expect(t, "nodes", []string{"db-1", "db-2"}, f.balancer().NodeNames())
}

func TestUnequalWeightsAreReported(t *testing.T) {
	f := newFixture(t, Config{})
	expect(t, "degraded", "", f.ensure().Degraded)
	f.editBackend(func(b *provider.Backend) { b.Weight = 5 })
	if got := f.ensure().Degraded; !strings.Contains(got, "weights") {
		t.Errorf("degraded is %q", got)
	}
}

func TestThePortMovesWithTheMajorityAndStaysOnATie(t *testing.T) {
	f := newFixture(t, Config{})
	for _, step := range []struct {
		ports []int32
		want  int32
	}{
		{[]int32{1, 1, 1, 1}, 1}, {[]int32{2, 2, 1, 1}, 1}, {[]int32{2, 2, 2, 1}, 2}, {[]int32{1, 1, 2, 2}, 2}, {nil, 2},
	} {
		f.request.Backends = nil
		for i, port := range step.ports {
			f.request.Backends = append(f.request.Backends, backend(i, port))
		}
		f.ensure()
		expect(t, "backend port", step.want, f.balancer().Service.Spec.Ports[0].NodePort)
	}
}

func TestEveryReadyBackendIsOnTheChosenPortOrSkipped(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	f := newFixture(t, Config{})
	for range 300 {
		f.request.Backends = nil
		for i := range random.IntN(7) {
			b := backend(i, 1+random.Int32N(3))
			if random.IntN(4) == 0 {
				b.State = provider.BackendNotReady
			}
			f.request.Backends = append(f.request.Backends, b)
		}
		skipped, balancer := reasons(f.ensure()), f.balancer()
		for _, b := range f.request.Backends {
			ready, onPort := b.State == provider.BackendReady, b.Ports[0].Port == balancer.Service.Spec.Ports[0].NodePort
			if slices.Contains(balancer.NodeNames(), b.Name) != (ready && onPort) || (skipped[b.Name] != "") != (ready && !onPort) {
				t.Fatalf("%s of %+v: the cloud has %v, and skipped is %v", b.Name, f.request.Backends, balancer.NodeNames(), skipped)
			}
		}
	}
}
