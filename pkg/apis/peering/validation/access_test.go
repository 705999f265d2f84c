package validation

import (
	"fmt"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

var someHash = strings.Repeat("0f", 32)

func validInvitation() *peering.Invitation {
	return &peering.Invitation{ObjectMeta: metav1.ObjectMeta{Name: "a", Namespace: "n"}, Spec: peering.InvitationSpec{
		Role: peering.CredentialRolePeer, SecretHash: someHash, Uses: 2, TTLSeconds: 1, Limits: peering.PeerLimits{MaxWeight: 1},
	}}
}

func TestInvitations(t *testing.T) {
	type invitation = peering.Invitation
	forHosts := func(i *invitation) {
		i.Namespace, i.Spec.Role, i.Spec.Provider = "peer-system", peering.CredentialRoleBalancer, "edge"
	}
	manyLabels := map[string]string{}
	for n := range 33 {
		manyLabels[fmt.Sprint("k", n)] = ""
	}
	for name, test := range map[string]struct {
		change func(*invitation)
		want   string
	}{
		"for peers":         {func(*invitation) {}, ""},
		"for hosts":         {forHosts, ""},
		"a dot in the name": {func(i *invitation) { i.Name = "a.b" }, "metadata.name"},
		"for admins":        {func(i *invitation) { i.Spec.Role = peering.CredentialRoleAdmin }, "spec.role"},
		"a replica": {func(i *invitation) {
			i.Namespace, i.Spec.Role, i.Spec.Limits = "peer-system", "replica", peering.PeerLimits{MaxWeight: 1}
		}, ""},
		"a replica elsewhere": {func(i *invitation) { i.Spec.Role, i.Spec.Limits = "replica", peering.PeerLimits{MaxWeight: 1} }, "must be peer-system"},
		"a replica's limits": {func(i *invitation) {
			i.Namespace, i.Spec.Role, i.Spec.Limits.CIDRs = "peer-system", "replica", []string{"192.0.2.0/24"}
		}, "no limit could hold it"},
		"a peer's provider":        {func(i *invitation) { i.Spec.Provider = "edge" }, "only a balancer host"},
		"hosts with no provider":   {func(i *invitation) { forHosts(i); i.Spec.Provider = "" }, "spec.provider: Required"},
		"hosts elsewhere":          {func(i *invitation) { forHosts(i); i.Namespace = "n" }, "must be peer-system"},
		"no hash":                  {func(i *invitation) { i.Spec.SecretHash = "" }, "spec.secretHash"},
		"an upper-case hash":       {func(i *invitation) { i.Spec.SecretHash = someHash[:31] + "F" + someHash[32:] }, "spec.secretHash: Invalid value: must be"},
		"too many uses":            {func(i *invitation) { i.Spec.Uses = 100001 }, "spec.uses"},
		"a negative lifetime":      {func(i *invitation) { i.Spec.TTLSeconds = -1 }, "spec.ttlSeconds"},
		"a prefix ending in -":     {func(i *invitation) { i.Spec.NamePrefix = "web-" }, ""},
		"a prefix ending in .":     {func(i *invitation) { i.Spec.NamePrefix = "web." }, ""},
		"a whole name as prefix":   {func(i *invitation) { forHosts(i); i.Spec.NamePrefix = strings.Repeat("a", 63) }, ""},
		"a dot in a host's prefix": {func(i *invitation) { forHosts(i); i.Spec.NamePrefix = "lb.a" }, "spec.namePrefix"},
		"an upper-case prefix":     {func(i *invitation) { i.Spec.NamePrefix = "Web" }, "spec.namePrefix"},
		"the role label":           {func(i *invitation) { i.Spec.Limits.Labels = map[string]string{v1alpha1.LabelRole: ""} }, "only the server"},
		"the provider label":       {func(i *invitation) { i.Spec.Limits.Labels = map[string]string{v1alpha1.LabelProvider: "edge"} }, "only the server"},
		"a bad label":              {func(i *invitation) { i.Spec.Limits.Labels = map[string]string{"app": "a b"} }, "spec.limits.labels"},
		"too many labels":          {func(i *invitation) { i.Spec.Limits.Labels = manyLabels }, "at most 32"},
		"an address as a network":  {func(i *invitation) { i.Spec.Limits.CIDRs = []string{"192.0.2.1"} }, "spec.limits.cidrs[0]"},
		"too heavy":                {func(i *invitation) { i.Spec.Limits.MaxWeight = 257 }, "spec.limits.maxWeight"},
	} {
		t.Run(name, func(t *testing.T) {
			object := validInvitation()
			test.change(object)
			expect(t, ValidateInvitation(object), test.want)
		})
	}
}

func TestInvitationUpdates(t *testing.T) {
	for want, change := range map[string]func(*peering.Invitation){
		"":                          func(i *peering.Invitation) { i.Status.Used, i.Labels = 2, map[string]string{"a": "b"} },
		"make a new invitation":     func(i *peering.Invitation) { i.Spec.Uses++ },
		"status.used":               func(i *peering.Invitation) { i.Status.Used = 3 },
		"status.pending[0].keyHash": func(i *peering.Invitation) { i.Status.Pending = []peering.PendingJoin{{Name: "a"}} },
	} {
		changed := validInvitation()
		change(changed)
		expect(t, ValidateInvitationUpdate(changed, validInvitation()), want)
	}
}

func TestCredentials(t *testing.T) {
	for want, change := range map[string]func(*peering.Credential){
		"": func(*peering.Credential) {},
		"metadata.name": func(c *peering.Credential) {
			c.Namespace, c.Spec.Role, c.Spec.Provider = "peer-system", peering.CredentialRoleBalancer, "edge"
		},
		"spec.keyHash":    func(c *peering.Credential) { c.Spec.KeyHash = "0f" },
		"spec.inviteTime": func(c *peering.Credential) { c.Spec.InviteTime = metav1.MicroTime{} },
	} {
		credential := &peering.Credential{ObjectMeta: metav1.ObjectMeta{Name: "db-1.example.com", Namespace: "n"}, Spec: peering.CredentialSpec{
			Role: peering.CredentialRolePeer, KeyHash: someHash, Limits: peering.PeerLimits{MaxWeight: 1}, InviteTime: metav1.NowMicro(), JoinTime: metav1.NowMicro(),
		}}
		change(credential)
		expect(t, ValidateCredential(credential), want)
	}
}

func TestRevocations(t *testing.T) {
	for spec, want := range map[peering.RevocationSpec]string{
		{Role: "peer", Namespace: "n", Name: "db-1.example.com"}:  "",
		{Role: "viewer", Name: "Zoë <zoe@example.com>"}:           "",
		{Role: "balancer", Name: "2001:db8::1"}:                   "",
		{Role: "peer", Name: "a"}:                                 "spec.namespace: Required",
		{Role: "peer", Namespace: "n", Name: "A"}:                 "spec.name",
		{Role: "balancer", Namespace: "peer-system", Name: "lb1"}: "only a peer",
		{Role: "admin"}:               "spec.name: Required",
		{Role: "admin", Name: "a\nb"}: "control characters",
		{Role: "server", Name: "a"}:   "spec.role",
		{Role: "replica", Name: "a"}:  "",
	} {
		expect(t, ValidateRevocation(&peering.Revocation{ObjectMeta: metav1.ObjectMeta{Name: "a"}, Spec: spec}), want)
	}
	old := &peering.Revocation{Status: peering.RevocationStatus{RevocationTime: new(metav1.NowMicro())}}
	for want, change := range map[string]func(*peering.Revocation){
		"":                      func(r *peering.Revocation) { r.Status.RemovalTime = new(metav1.Now()) },
		"make a new revocation": func(r *peering.Revocation) { r.Spec.Name = "b" },
		"status.revocationTime": func(r *peering.Revocation) { r.Status.RevocationTime = nil },
	} {
		changed := old.DeepCopy()
		change(changed)
		expect(t, ValidateRevocationUpdate(changed, old), want)
	}
}
