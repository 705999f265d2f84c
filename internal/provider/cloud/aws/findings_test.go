//go:build !providerless

package aws

import (
	"net/netip"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	upstream "k8s.io/cloud-provider-aws/pkg/providers/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/cloud"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// fixture is a public network balancer that matches its spec, and shares a rule with another.
type fixture struct {
	account account
	call    cloud.Call
	state   observedState
}

func newFixture() *fixture {
	f := &fixture{state: observedState{
		balancer:  &balancer{scheme: schemePublic},
		targets:   sets.New("i-1"),
		instances: map[string]instance{"i-1": {securityGroups: []string{"sg-1"}}},
		rules:     []rule{{group: "sg-1", protocol: "tcp", port: 5432, source: netip.MustParsePrefix("192.0.2.0/24"), owner: "other", forClients: true}},
	}}
	f.call.CloudName, f.call.Service = "own", &corev1.Service{}
	f.call.Spec.Parameters = map[string]string{upstream.ServiceAnnotationLoadBalancerType: "nlb"}
	f.call.Service.Annotations = f.call.Spec.Parameters
	f.call.Service.Spec.Ports = []corev1.ServicePort{{Protocol: corev1.ProtocolTCP, Port: 80, NodePort: 5432}}
	f.call.Service.Spec.LoadBalancerSourceRanges = []string{"192.0.2.0/24"}
	return f
}

func (f *fixture) ranges(t *testing.T) sourceRanges {
	t.Helper()
	ranges, err := sourceRangesOf(f.call.Service)
	if err != nil {
		t.Fatal(err)
	}
	return ranges
}

// Edits that several tests combine.
func noRanges(f *fixture)   { f.call.Service.Spec.LoadBalancerSourceRanges = nil }
func onlyIPv6(f *fixture)   { f.call.Service.Spec.LoadBalancerSourceRanges = []string{"2001:db8::/32"} }
func widerRule(f *fixture)  { f.state.rules[0].source = netip.MustParsePrefix("0.0.0.0/0") }
func ofService(f *fixture)  { f.call.Spec.Service = &v1alpha1.ServiceOrigin{} }
func unmanaged(f *fixture)  { f.account.config.Global.DisableSecurityGroupIngress = true }
func classic(f *fixture)    { delete(f.call.Spec.Parameters, upstream.ServiceAnnotationLoadBalancerType) }
func isInternal(f *fixture) { f.state.balancer.scheme = schemeInternal }
func wantsInternal(f *fixture) {
	f.call.Spec.Parameters[upstream.ServiceAnnotationLoadBalancerInternal] = "true"
}

type edits []func(*fixture)

func (e edits) fixture() *fixture {
	f := newFixture()
	for _, edit := range e {
		edit(f)
	}
	return f
}

func expectMention(t *testing.T, want, got string) {
	t.Helper()
	if (want == "") != (got == "") || !strings.Contains(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestUnenforcedSourceRangesAreReportedWithoutFalseAlarms(t *testing.T) {
	for name, test := range map[string]struct {
		edits edits
		want  string
	}{
		"as specified":                    {nil, ""},
		"no ranges":                       {edits{noRanges}, "to 0.0.0.0/0"},
		"no ranges, public Service":       {edits{noRanges, ofService}, ""},
		"no ranges, internal Service":     {edits{noRanges, ofService, isInternal, wantsInternal}, "to 0.0.0.0/0"},
		"no ranges, classic":              {edits{noRanges, classic}, ""},
		"no ranges, the operator's rules": {edits{noRanges, unmanaged}, ""},
		"ranges, the operator's rules":    {edits{unmanaged}, "DisableSecurityGroupIngress"},
		"ranges in the annotation": {edits{noRanges, func(f *fixture) {
			f.call.Service.Annotations[corev1.AnnotationLoadBalancerSourceRangesKey] = "192.0.2.0/24, 198.51.100.0/24"
		}}, ""},
		"client addresses hidden": {edits{func(f *fixture) {
			f.call.Service.Annotations[upstream.ServiceAnnotationLoadBalancerTargetGroupAttributes] = "proxy_protocol_v2.enabled=true, preserve_client_ip.enabled=false"
		}}, "preserve_client_ip"},
		"wider rule":                   {edits{widerRule}, "sg-1 also admits 0.0.0.0/0 to port 5432, for the balancer other"},
		"narrower rule":                {edits{func(f *fixture) { f.state.rules[0].source = netip.MustParsePrefix("192.0.2.128/25") }}, ""},
		"wider rule in another group":  {edits{widerRule, func(f *fixture) { f.state.rules[0].group = "sg-2" }}, ""},
		"wider rule on another port":   {edits{widerRule, func(f *fixture) { f.state.rules[0].port = 80 }}, ""},
		"wider rule for UDP":           {edits{widerRule, func(f *fixture) { f.state.rules[0].protocol = "udp" }}, ""},
		"wider rule for health checks": {edits{widerRule, func(f *fixture) { f.state.rules[0].forClients = false }}, ""},
		"the balancer itself filters":  {edits{widerRule, func(f *fixture) { f.state.balancer.hasSecurityGroup = true }}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			f := test.edits.fixture()
			expectMention(t, test.want, strings.Join(f.account.problems(f.call, f.ranges(t), &f.state), ". "))
		})
	}
}

func TestOnlyNewBalancersAndEditsAreRefused(t *testing.T) {
	edited := func(f *fixture) { f.call.Previous = &provider.Spec{} }
	absent := func(f *fixture) { f.state.balancer = nil }
	subnets := func(f *fixture) { f.call.Spec.Parameters[upstream.ServiceAnnotationLoadBalancerSubnets] = "subnet-1" }
	for name, test := range map[string]struct {
		edits edits
		want  string
	}{
		"IPv6 on a new balancer":        {edits{onlyIPv6, absent}, "IPv6"},
		"IPv6 in an edit":               {edits{onlyIPv6, edited}, "IPv6"},
		"IPv6 in the applied spec":      {edits{onlyIPv6}, ""},
		"scheme edited":                 {edits{wantsInternal, edited}, "internet-facing balancer internal"},
		"scheme edited to the real one": {edits{wantsInternal, edited, isInternal}, ""},
		"scheme edited before creation": {edits{wantsInternal, edited, absent}, ""},
		"wrong scheme, another edit":    {edits{isInternal, edited}, ""},
		"subnets edited":                {edits{subnets, edited}, "subnets"},
		"subnets edited, classic":       {edits{subnets, edited, classic}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			f, got := test.edits.fixture(), ""
			if err := checkSpec(f.call, f.ranges(t), f.state.balancer); err != nil {
				got = err.Error()
			}
			expectMention(t, test.want, got)
		})
	}
}

func TestDroppingIPv6NeverOpensTheBalancer(t *testing.T) {
	f := edits{onlyIPv6}.fixture()
	f.ranges(t).dropIPv6(f.call.Service)
	if f.ranges(t).empty() {
		t.Error("no range is left, which admits everyone")
	}
}
