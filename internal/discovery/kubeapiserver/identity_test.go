package kubeapiserver

import (
	"maps"
	"net/netip"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func lease(hostname, address string, age time.Duration) coordinationv1.Lease {
	return coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{
			Name:        "apiserver-" + hostname,
			Labels:      map[string]string{corev1.LabelHostname: hostname},
			Annotations: map[string]string{annotationPeerAddress: address},
		},
		Spec: coordinationv1.LeaseSpec{RenewTime: new(metav1.NewMicroTime(time.Unix(1e9, 0).Add(-age)))},
	}
}

func TestIdentityIsMatchedOnlyIfUnambiguous(t *testing.T) {
	one, two := netip.MustParseAddrPort("192.0.2.1:6443"), netip.MustParseAddrPort("192.0.2.2:6443")
	type (
		leases = []coordinationv1.Lease
		certs  = map[netip.AddrPort][]string
		names  = map[netip.AddrPort]string
	)
	gateOff := leases{lease("a", "", 0), lease("b", "", 0)}
	for name, test := range map[string]struct {
		leases leases
		certs  certs
		alone  bool
		want   names
	}{
		"by address":             {leases: leases{lease("a", one.String(), 0), lease("b", two.String(), 0)}, want: names{one: "a", two: "b"}},
		"by certificate":         {leases: gateOff, certs: certs{one: {"kubernetes", "A"}, two: {"b"}}, want: names{one: "a", two: "b"}},
		"no evidence":            {leases: gateOff},
		"shared certificate":     {leases: gateOff, certs: certs{one: {"a", "b"}, two: {"a", "b"}}},
		"one name on both":       {leases: gateOff, certs: certs{one: {"a"}, two: {"a"}}},
		"two claim one address":  {leases: leases{lease("a", one.String(), 0), lease("b", one.String(), 0)}},
		"a dead one's claim":     {leases: leases{lease("a", one.String(), time.Minute), lease("b", one.String(), 0)}, want: names{one: "b"}},
		"the evidence disagrees": {leases: leases{lease("a", one.String(), 0), lease("b", "", 0)}, certs: certs{one: {"b"}}},
		"the only one":           {leases: leases{lease("a", "", time.Hour), lease("b", "", 0)}, alone: true, want: names{one: "b"}},
		"one of two":             {leases: gateOff, alone: true},
	} {
		t.Run(name, func(t *testing.T) {
			endpoints := []netip.AddrPort{one, two}
			if test.alone {
				endpoints = endpoints[:1]
			}
			got := names{}
			for endpoint, id := range matchIdentities(endpoints, test.leases, test.certs) {
				got[endpoint] = id.hostname
			}
			if !maps.Equal(got, test.want) {
				t.Errorf("got %v, want %v", got, test.want)
			}
		})
	}
}
