package validation

import (
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

func TestEachRuleOfAnLBProviderNamesItsField(t *testing.T) {
	for want, edit := range map[string]func(*peering.LBProvider){
		"":                         func(*peering.LBProvider) {},
		"metadata.name":            func(p *peering.LBProvider) { p.Name = "edge.example" },
		"metadata.namespace":       func(p *peering.LBProvider) { p.Namespace = "default" },
		"spec.loadBalancerClass":   func(p *peering.LBProvider) { p.Spec.LoadBalancerClass = "a/b/c" },
		"spec.allow.namespaces[0]": func(p *peering.LBProvider) { p.Spec.Allow.Namespaces[0] = "team-*" },
		"spec.allow.namespaceSelector.matchLabels": func(p *peering.LBProvider) { p.Spec.Allow.NamespaceSelector.MatchLabels["tier"] = "a b" },
		"spec.allow.ports[0]":                      func(p *peering.LBProvider) { p.Spec.Allow.Ports[0] = intstr.FromInt32(65536) },
		"spec.allow.ports[1]":                      func(p *peering.LBProvider) { p.Spec.Allow.Ports[1] = intstr.FromString("https") },
		"spec.allow.addresses[0]":                  func(p *peering.LBProvider) { p.Spec.Allow.Addresses[0] = "192.0.2.1" },
		"spec.allow.parameters[0]":                 func(p *peering.LBProvider) { p.Spec.Allow.Parameters[0] = "a?" },
		"spec.announce":                            func(p *peering.LBProvider) { p.Spec.Announce = "BGP" },
		"spec.addresses":                           func(p *peering.LBProvider) { p.Spec.Addresses = make([]string, 257) },
		"status.pool.addresses[1].ip": func(p *peering.LBProvider) {
			p.Status.Pool = &peering.PoolStatus{Addresses: []peering.PoolAddress{{IP: "192.0.2.1"}, {IP: "192.0.2.1"}}}
		},
		"status.hosts[1].name":    func(p *peering.LBProvider) { p.Status.Hosts[1].Name = "a" },
		"status.hosts[1].reason":  func(p *peering.LBProvider) { p.Status.Hosts[1].Reason = "two words" },
		"status.hosts[1].message": func(p *peering.LBProvider) { p.Status.Hosts[1].Message = strings.Repeat("é", 513) },
	} {
		provider := &peering.LBProvider{
			ObjectMeta: metav1.ObjectMeta{Name: "edge"},
			Spec: peering.LBProviderSpec{LoadBalancerClass: "example.com/edge", Allow: peering.ProviderAllow{
				Namespaces: []string{"team"}, NamespaceSelector: &metav1.LabelSelector{MatchLabels: map[string]string{"tier": "gold"}},
				Ports:     peering.AllowedPorts{intstr.FromInt32(443), intstr.FromString("1024-9999")},
				Addresses: []string{"192.0.2.0/24"}, Parameters: []string{"example.com/*"},
			}},
			Status: peering.LBProviderStatus{Hosts: []peering.ProviderHost{{Name: "a", Address: "192.0.2.1", Ready: true}, {Name: "b", Reason: "Drained"}}},
		}
		edit(provider)
		var got []string
		for _, err := range append(ValidateLBProvider(provider), ValidateLBProviderStatus(provider)...) {
			got = append(got, err.Field)
		}
		if strings.Join(got, " ") != want {
			t.Errorf("got errors for %q, want %q", got, want)
		}
	}
}

func TestAPoolHasOnlyAddressesThatABalancerCanHave(t *testing.T) {
	for entry, want := range map[string]string{
		"192.0.2.100-192.0.2.120":   "",
		"2001:db8::/48":             "",
		"fd00::1":                   "",
		"0.0.0.0/0":                 "unspecified",
		"::":                        "unspecified",
		"126.255.255.255-128.0.0.0": "loopback",
		"::1":                       "loopback",
		"169.254.169.254":           "link-local",
		"fe80::/64":                 "link-local",
		"224.0.0.18":                "multicast",
		"ff02::1":                   "multicast",
		"255.255.255.255":           "broadcast",
		"::ffff:192.0.2.1":          "IPv4-mapped",
		"::ffff:192.0.2.0/120":      "IPv4-mapped",
		"2001:db8::1%eth0":          "no zone",
		strings.Repeat("1", 129):    "128 bytes",
	} {
		errs := ValidateLBProvider(&peering.LBProvider{ObjectMeta: metav1.ObjectMeta{Name: "edge"}, Spec: peering.LBProviderSpec{Addresses: []string{entry}}})
		if len(errs) != min(len(want), 1) || want != "" && !strings.Contains(errs[0].Error(), want) {
			t.Errorf("%s: got %v, want %q", entry, errs, want)
		}
	}
}
