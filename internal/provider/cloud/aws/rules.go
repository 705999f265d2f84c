//go:build !providerless

package aws

import (
	"context"
	"net/netip"
	"strings"
	"sync"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	ec2types "github.com/aws/aws-sdk-go-v2/service/ec2/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
	upstream "k8s.io/cloud-provider-aws/pkg/providers/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/cloud"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// A security group has one rule for each port and source range, however many network balancers
// need it. Upstream marks the rule with the name of the balancer that needed it first, and
// removes it when that balancer no longer needs it. So whenever a balancer's rules change, the
// guard has the other balancers on those ports ensured again, which restores the rules that
// they need.

const (
	rulePollInterval = 2 * time.Second
	ruleRecheckDelay = 10 * time.Second
)

// rule is an ingress rule that upstream made on the instances' security group.
type rule struct {
	group, protocol string
	port            int32
	source          netip.Prefix
	// owner is the name of the balancer that the rule was made for.
	owner string
	// forClients is false for a rule that admits health checks.
	forClients bool
}

// rules returns the rules of every network balancer in b's VPC, or none if b is nil.
func (a *account) rules(ctx context.Context, b *balancer) ([]rule, error) {
	if b == nil || a.config.Global.DisableSecurityGroupIngress {
		return nil, nil
	}
	var rules []rule
	pages := ec2.NewDescribeSecurityGroupsPaginator(a.ec2, &ec2.DescribeSecurityGroupsInput{
		Filters: []ec2types.Filter{{Name: new("vpc-id"), Values: []string{b.vpc}}},
	})
	for pages.HasMorePages() {
		page, err := pages.NextPage(ctx)
		if err != nil {
			return nil, err
		}
		for _, group := range page.SecurityGroups {
			rules = append(rules, rulesOf(group)...)
		}
	}
	return rules, nil
}

func rulesOf(group ec2types.SecurityGroup) []rule {
	var rules []rule
	for _, permission := range group.IpPermissions {
		for _, ipRange := range permission.IpRanges {
			kind, owner, _ := strings.Cut(aws.ToString(ipRange.Description), "=")
			source, err := netip.ParsePrefix(aws.ToString(ipRange.CidrIp))
			if err != nil || kind != upstream.NLBClientRuleDescription && kind != upstream.NLBHealthCheckRuleDescription {
				continue
			}
			rules = append(rules, rule{
				group: aws.ToString(group.GroupId), protocol: aws.ToString(permission.IpProtocol), port: aws.ToInt32(permission.FromPort),
				source: source, owner: owner, forClients: kind == upstream.NLBClientRuleDescription,
			})
		}
	}
	return rules
}

// changedPorts returns the ports on which the owner has gained or lost a rule.
func changedPorts(owner string, before, after []rule) sets.Set[int32] {
	ports := sets.New[int32]()
	for r := range sets.New(before...).SymmetricDifference(sets.New(after...)) {
		if r.owner == owner {
			ports.Insert(r.port)
		}
	}
	return ports
}

// resyncIfRulesChanged resyncs the other balancers on the ports where this balancer's rules
// have changed, and reports whether any have. If the read fails it does nothing, and leaves
// the work to recheckRules. A resync bypasses the retry backoff, so balancers that AWS is
// throttling would otherwise keep resyncing each other.
func (g *guard) resyncIfRulesChanged(ctx context.Context, call cloud.Call, b *balancer, before []rule) bool {
	if len(before) == 0 {
		return false
	}
	after, err := g.rules(ctx, b)
	if err != nil {
		return false
	}
	ports := changedPorts(call.CloudName, before, after)
	g.ports.resyncOthers(call.Ref, ports)
	return ports.Len() > 0
}

// recheckRules compares the rules again after a delay, in the background. AWS may still list a
// rule just after its removal, either to this call or to the call that should restore it.
func (g *guard) recheckRules(ctx context.Context, call cloud.Call, b *balancer, before []rule) {
	if owned := changedPorts(call.CloudName, before, nil); len(g.ports.others(call.Ref, owned)) == 0 {
		return
	}
	time.AfterFunc(ruleRecheckDelay, func() {
		// If the read fails, all the rules count as removed.
		after, _ := g.rules(context.WithoutCancel(ctx), b)
		g.ports.resyncOthers(call.Ref, changedPorts(call.CloudName, before, after))
	})
}

// pollRules watches for a change of the balancer's rules until stop is called.
func (g *guard) pollRules(ctx context.Context, call cloud.Call, b *balancer, before []rule) (stop func()) {
	polling, stop := context.WithCancel(ctx)
	go func() {
		// The only error is that it was stopped.
		_ = wait.PollUntilContextCancel(polling, rulePollInterval, false, func(context.Context) (bool, error) {
			changed := g.resyncIfRulesChanged(ctx, call, b, before)
			if changed {
				g.recheckRules(ctx, call, b, before)
			}
			return changed, nil
		})
	}()
	return stop
}

// portUsers tracks which network balancers use which backend ports.
type portUsers struct {
	resync func(provider.Ref)

	mu    sync.Mutex
	ports map[provider.Ref]sets.Set[int32]
}

func newPortUsers(resync func(provider.Ref)) *portUsers {
	return &portUsers{resync: resync, ports: map[provider.Ref]sets.Set[int32]{}}
}

// add must be called before upstream runs. Upstream may find a rule in place just before a
// concurrent call removes it, and that call must know to resync this balancer.
func (u *portUsers) add(ref provider.Ref, ports ...int32) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.ports[ref] = u.ports[ref].Union(sets.New(ports...))
}

func (u *portUsers) set(ref provider.Ref, ports sets.Set[int32]) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.ports[ref] = ports
}

func (u *portUsers) forget(ref provider.Ref) {
	u.mu.Lock()
	defer u.mu.Unlock()
	delete(u.ports, ref)
}

// others returns the balancers that use any of the ports, without except.
func (u *portUsers) others(except provider.Ref, ports sets.Set[int32]) []provider.Ref {
	list := ports.UnsortedList()
	u.mu.Lock()
	defer u.mu.Unlock()
	var refs []provider.Ref
	for ref, used := range u.ports {
		if ref != except && used.HasAny(list...) {
			refs = append(refs, ref)
		}
	}
	return refs
}

func (u *portUsers) resyncOthers(changed provider.Ref, ports sets.Set[int32]) {
	for _, ref := range u.others(changed, ports) {
		u.resync(ref)
	}
}
