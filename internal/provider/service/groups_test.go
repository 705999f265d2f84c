package service

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

var headless = &corev1.Service{Spec: corev1.ServiceSpec{ClusterIP: corev1.ClusterIPNone}}

func backend(name string, addresses ...string) provider.Backend {
	b := provider.Backend{Name: name, State: provider.BackendReady, Weight: 1, Ports: []v1alpha1.PeerPort{{Name: "pg", Port: 5432, Protocol: v1alpha1.ProtocolTCP}}}
	for _, address := range addresses {
		b.Addresses = append(b.Addresses, netip.MustParseAddr(address))
	}
	return b
}

func balancerOf(backends ...provider.Backend) provider.Balancer {
	return provider.Balancer{
		Ref:      provider.Ref{ID: "id", Namespace: "prod", Name: "db"},
		Spec:     provider.Spec{Listeners: []provider.Listener{{Name: "sql", Port: 1, Protocol: v1alpha1.ProtocolTCP, TargetPort: new(intstr.FromString("pg"))}}},
		Backends: backends,
	}
}

func TestConditionsAreAlwaysExplicit(t *testing.T) {
	for _, test := range []struct {
		state                       provider.BackendState
		weight                      int32
		publishNotReady             bool
		ready, serving, terminating bool
	}{
		{provider.BackendReady, 1, false, true, true, false},
		{provider.BackendReady, 0, false, false, true, false},
		{provider.BackendNotReady, 1, false, false, false, false},
		{provider.BackendNotReady, 1, true, true, false, false},
		{provider.BackendDraining, 1, false, false, false, true},
	} {
		got := endpointFor("prod", &provider.Backend{State: test.state, Weight: test.weight}, settings{publishNotReady: test.publishNotReady})
		if diff := cmp.Diff(discoveryv1.EndpointConditions{Ready: &test.ready, Serving: &test.serving, Terminating: &test.terminating}, got.Conditions); diff != "" {
			t.Errorf("%+v: %s", test, diff)
		}
	}
}

func TestBadBackendsAreSkippedAndTheRestGrouped(t *testing.T) {
	dead, moved, portless, misnamed := backend("a-dead", "192.0.2.1"), backend("moved", "192.0.2.1"), backend("portless", "192.0.2.3"), backend("misnamed", "192.0.2.4")
	dead.State, moved.Ports[0].Port, portless.Ports, misnamed.Hostname = provider.BackendNotReady, 5433, nil, "a.b"
	balancer := balancerOf(dead, backend("dual", "192.0.2.1", "2001:db8::1"), backend("local", "127.0.0.1"), misnamed, moved, portless, backend("six", "2001:db8::2"))
	skipped := []string{"a-dead: DuplicateAddress", "local: UnusableAddress", "misnamed: InvalidName", "portless: NoTargetPort"}
	four := []string{"IPv4 sql/TCP/5432 [192.0.2.1]", "IPv4 sql/TCP/5433 [192.0.2.1]"}

	for service, want := range map[*corev1.Service][]string{
		headless: slices.Concat(four, []string{"IPv6 sql/TCP/5432 [2001:db8::1 2001:db8::2]"}, skipped),
		{Spec: corev1.ServiceSpec{ClusterIP: "10.96.0.9", IPFamilies: []corev1.IPFamily{corev1.IPv4Protocol}}}: slices.Concat(four, skipped, []string{"six: UnusableAddress"}),
	} {
		groups, left := desiredGroups(balancer, settings{}, service)
		var got []string
		for _, g := range groups {
			got = append(got, fmt.Sprint(groupKey(g.family, g.ports), " ", slices.Sorted(maps.Keys(g.endpoints))))
		}
		for _, backend := range left {
			got = append(got, backend.Name+": "+backend.Reason)
		}
		if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("cluster IP %s: %s", service.Spec.ClusterIP, diff)
		}
	}
}

// manyBackends returns count backends, each with its own address.
func manyBackends(count int) []provider.Backend {
	var backends []provider.Backend
	for i := range count {
		backends = append(backends, backend(fmt.Sprint("b", i), fmt.Sprintf("2001:db8::%x", i+1)))
	}
	return backends
}

func TestTruncatedEndpointsKeepReadyAddressesFirst(t *testing.T) {
	balancer := balancerOf(manyBackends(maxLegacyAddresses + 5)...)
	for i := range 10 {
		balancer.Backends[i].State = provider.BackendNotReady
	}
	groups, _ := desiredGroups(balancer, settings{}, headless)
	got := desiredEndpoints(balancer.Ref, headless, nil, groups)
	if subset := got.Subsets[0]; len(subset.Addresses) != maxLegacyAddresses-5 || len(subset.NotReadyAddresses) != 5 || got.Annotations[corev1.EndpointsOverCapacity] != "truncated" {
		t.Errorf("got %d ready, %d others and the annotations %v", len(subset.Addresses), len(subset.NotReadyAddresses), got.Annotations)
	}
}

func TestSettingsThatCannotBeHonouredAreNamed(t *testing.T) {
	with := func(key, value string) provider.Spec { return provider.Spec{Parameters: map[string]string{key: value}} }
	for want, spec := range map[string]provider.Spec{
		`does not know "name"`:                     with("name", "a"),
		`serviceName is "a.b"`:                     with(parameterName, "a.b"),
		`clusterIP is "127.0.0.1"`:                 with(parameterClusterIP, "127.0.0.1"),
		`legacyEndpoints is "no"`:                  with(parameterLegacyEndpoints, "no"),
		"algorithm, healthCheck":                   {Algorithm: v1alpha1.AlgorithmRoundRobin, HealthCheck: &v1alpha1.Probe{}},
		"proxyProtocol, idleTimeout":               {ProxyProtocol: new(true), IdleTimeoutSeconds: new(int32(1))},
		"backupSelector, maxConnectionsPerBackend": {BackupSelector: &metav1.LabelSelector{}, MaxConnectionsPerBackend: new(int32(1))},
		"sourceRanges":                             {SourceRanges: make([]netip.Prefix, 1)},
		"addresses":                                {Addresses: make([]netip.Addr, 1)},
		"sessionAffinity":                          {SessionAffinity: v1alpha1.SessionAffinityClientIP},
		"type LoadBalancer":                        {Service: &v1alpha1.ServiceOrigin{}},
	} {
		_, err := parseSettings(spec)
		if refused, ok := errors.AsType[*provider.RefusedError](err); !ok || !strings.Contains(refused.Message, want) {
			t.Errorf("got error %v, want a refusal with %q", err, want)
		}
	}
}

func FuzzParseSettings(f *testing.F) {
	for _, value := range []string{"auto", "NONE", "::ffff:10.96.0.9", "fe80::1%lo", "True", "db"} {
		for _, key := range []string{parameterClusterIP, parameterName, parameterPublishNotReady} {
			f.Add(key, value)
		}
	}
	f.Fuzz(func(t *testing.T, key, value string) {
		s, err := parseSettings(provider.Spec{Parameters: map[string]string{key: value}})
		if err != nil {
			return
		}
		if address, _ := netip.ParseAddr(s.clusterIP); s.clusterIP != "" && s.clusterIP != corev1.ClusterIPNone && (address.String() != s.clusterIP || address.Is4In6()) {
			t.Errorf("the cluster IP is %q", s.clusterIP)
		}
		if _, err := desiredService(balancerOf(), s); err != nil {
			t.Errorf("the settings %+v were accepted, and then: %v", s, err)
		}
	})
}
