package auth

import (
	"context"
	"net/netip"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apiserver/pkg/admission"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/server/revocation"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func TestAJoinedMachineIsJudgedByWhatItChanges(t *testing.T) {
	type peer = peering.PeerEndpoint
	weight := func(w int32) func(*peer) { return func(p *peer) { p.Spec.Weight = &w } }
	addresses := func(a ...string) func(*peer) { return func(p *peer) { p.Spec.Addresses = a } }
	version := func(p *peer) { p.Spec.Version = "2" }
	probe := func(p *peer) { p.Spec.Probe = &peering.Probe{} }
	instance := func(p *peer) { p.Spec.ProviderID = "aws:///a/i-1" }
	anyAddress := func(m *pki.Machine) { m.CIDRs = nil }
	host := func(m *pki.Machine) { m.Provider, m.CIDRs = "edge", nil }
	for name, test := range map[string]struct {
		machine           func(*pki.Machine)
		operator, changed func(*peer)
		want              string
	}{
		"the highest weight":     {changed: weight(4)},
		"a weight above":         {changed: weight(5), want: "spec.weight to 4"},
		"the operator's weight":  {operator: weight(100), changed: version},
		"below the operator's":   {operator: weight(100), changed: weight(99), want: "spec.weight"},
		"a mapped address":       {changed: addresses("::ffff:192.0.2.9")},
		"an address outside":     {changed: addresses("198.51.100.1"), want: "spec.addresses"},
		"a mapped one outside":   {changed: addresses("::ffff:198.51.100.1"), want: "spec.addresses"},
		"a second one outside":   {changed: addresses("192.0.2.1", "2001:db8::1"), want: "spec.addresses"},
		"the operator's address": {operator: addresses("198.51.100.1"), changed: version},
		"no limit on addresses":  {machine: anyAddress, changed: addresses("198.51.100.1")},
		"another label":          {changed: func(p *peer) { p.Labels["tier"] = "gold" }, want: "labels"},
		"another value":          {changed: func(p *peer) { p.Labels["app"] = "web" }, want: "labels"},
		"the operator's label":   {operator: func(p *peer) { p.Labels["tier"] = "gold" }, changed: version},
		"another name":           {changed: func(p *peer) { p.Name = "b" }, want: "is for the peer"},
		"an instance":            {changed: instance, want: "spec.providerID"},
		"a Node":                 {changed: func(p *peer) { p.Spec.NodeName = "n" }, want: "spec.nodeName"},
		"the operator's cloud":   {operator: instance, changed: version},
		"any instance":           {machine: anyAddress, changed: instance},
		"its own hostname":       {changed: func(p *peer) { p.Spec.Hostname = "a" }},
		"another's hostname":     {changed: func(p *peer) { p.Spec.Hostname = "b" }, want: "spec.hostname"},
		"the operator's name":    {operator: func(p *peer) { p.Spec.Hostname = "b" }, changed: version},
		"no lease":               {changed: func(p *peer) { p.Spec.Lease = nil }, want: "spec.lease"},
		"a lease taken away":     {operator: func(p *peer) { p.Spec.Lease = nil }, changed: version},
		"a peer's probe":         {changed: probe},
		"a host's probe":         {machine: host, changed: probe, want: "spec.probe"},
		"a host's instance":      {machine: host, changed: instance, want: "spec.providerID"},
		"a replica's record":     {operator: func(p *peer) { p.Labels[v1alpha1.LabelRole] = v1alpha1.RolePeerAPIServer }, changed: version, want: "role"},
	} {
		m := pki.Machine{Name: "a.example.com", MaxWeight: 4, Labels: labels.Set{"app": "db"}, CIDRs: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}}
		if test.machine != nil {
			test.machine(&m)
		}
		caller := &peerUser{Peer: pki.Peer{Name: m.Name, Labels: m.Labels}, joined: &m}
		old := &peer{
			ObjectMeta: metav1.ObjectMeta{Name: m.Name, UID: "1", Labels: labels.Set{"app": "db"}},
			Spec:       peering.PeerEndpointSpec{Addresses: []string{"192.0.2.1"}, Lease: &peering.LeasePolicy{}},
		}
		// A creation is held to the same, and so is an apply that creates.
		olds := []*peer{old, {}}
		if test.operator != nil {
			test.operator(old)
			olds = olds[:1]
		}
		for _, stored := range olds {
			changed := old.DeepCopy()
			test.changed(changed)
			err := admit(&revocation.List{}, caller, stored, changed)
			if (err == nil) != (test.want == "") || err != nil && !strings.Contains(err.Error(), test.want) {
				t.Errorf("%s, over the UID %q: got %v, want %q", name, stored.UID, err, test.want)
			}
		}
	}
}

func TestASuccessorCannotTakeOverARevokedMachinesRecord(t *testing.T) {
	list, now := &revocation.List{}, metav1.NowMicro()
	list.Replace([]*v1alpha1.Revocation{{
		Spec:   v1alpha1.RevocationSpec{Role: v1alpha1.CredentialRolePeer, Namespace: "prod", Name: "a"},
		Status: v1alpha1.RevocationStatus{RevocationTime: &now},
	}})
	old := &peering.PeerEndpoint{ObjectMeta: metav1.ObjectMeta{Namespace: "prod", Name: "a", UID: "1", CreationTimestamp: metav1.NewTime(now.Add(-time.Hour))}}
	successor := &peerUser{Peer: pki.Peer{Namespace: "prod", Name: "a"}}
	if err := admit(list, successor, old, old.DeepCopy()); err == nil || !strings.Contains(err.Error(), "has yet to be deleted") {
		t.Errorf("got %v", err)
	}
}

func admit(list *revocation.List, caller *peerUser, old, changed *peering.PeerEndpoint) error {
	version := peering.SchemeGroupVersion
	return peerAdmission{list}.Admit(context.Background(), admission.NewAttributesRecord(changed, old, version.WithKind("PeerEndpoint"),
		changed.Namespace, changed.Name, version.WithResource("peerendpoints"), "", admission.Update, nil, false, caller), nil)
}
