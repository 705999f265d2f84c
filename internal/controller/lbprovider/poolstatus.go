package lbprovider

import (
	"fmt"
	"math"
	"math/big"
	"net/netip"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"

	"github.com/peer-apiserver/peer-apiserver/internal/bounds"
	"github.com/peer-apiserver/peer-apiserver/internal/cidr"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/pool"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// poolStatus returns nil for a provider that has no pool, and no address left over from one.
func (s *snapshot) poolStatus() *v1alpha1.PoolStatus {
	old := s.object.Status.Pool
	if s.pool == nil || len(s.pool.usage)+len(s.pool.InUse) == 0 {
		return nil
	}
	total, free := new(big.Int), new(big.Int)
	for _, usage := range s.pool.usage {
		total.Add(total, usage.Total)
		free.Add(free, usage.Free)
	}
	status := &v1alpha1.PoolStatus{Total: saturate(total), Free: saturate(free)}
	if !s.pool.complete && old != nil && s.object.Status.ObservedGeneration == s.object.Generation {
		// The counts depend on the hosts' subnets, which are not all known yet.
		status.Total, status.Free = old.Total, old.Free
	}
	for _, address := range s.pool.InUse[:min(len(s.pool.InUse), bounds.PoolAddresses)] {
		holding := s.pool.Addresses[address]
		status.Addresses = append(status.Addresses, v1alpha1.PoolAddress{
			IP: address.String(), Holders: holding.Holders, Reason: holding.Reason, Message: holding.Message,
		})
	}
	return status
}

func saturate(count *big.Int) int64 {
	if !count.IsInt64() {
		return math.MaxInt64
	}
	return count.Int64()
}

// poolProblems returns what is wrong with the pool and its addresses, the most serious first.
func (s *snapshot) poolProblems(status *v1alpha1.LBProviderStatus) (problems []pool.Problem) {
	if s.pool == nil {
		return nil
	}
	if status.Pool != nil {
		problems = addressProblems(status.Pool.Addresses, s.pool.Announced)
	}
	if unheard := s.unheard(status.Hosts); unheard != "" {
		problems = append(problems, pool.Problem{Reason: v1alpha1.ReasonHostsUnheard, Message: unheard})
	}
	if s.waiting > 0 {
		problems = append(problems, pool.Problem{Reason: v1alpha1.ReasonPoolExhausted, Message: fmt.Sprintf(
			"The pool has no address left for %d of the bindings. Add to spec.addresses, or delete a binding.", s.waiting)})
	}
	own := cidr.SetOf(s.object.Spec.Addresses)
	for _, other := range s.others {
		if address, overlaps := cidr.FirstShared(own, cidr.SetOf(other.Spec.Addresses)); overlaps {
			problems = append(problems, pool.Problem{Reason: v1alpha1.ReasonPoolsOverlap, Message: fmt.Sprintf(
				"The pool overlaps that of %s, from %s. Only the older provider gives those addresses out. Remove them from one.", other.Name, address)})
		}
	}
	return problems
}

// addressProblems has one problem for each reason. Those that leave an address with no holder come first.
func addressProblems(addresses []v1alpha1.PoolAddress, announced bool) (problems []pool.Problem) {
	for _, unheld := range []bool{true, false} {
		var firsts []v1alpha1.PoolAddress
		affected := map[string][]netip.Addr{}
		for _, address := range addresses {
			if address.Reason == "" || unheld != (announced && len(address.Holders) == 0) {
				continue
			}
			if affected[address.Reason] == nil {
				firsts = append(firsts, address)
			}
			ip, _ := netip.ParseAddr(address.IP) // poolStatus wrote it, or validation has seen to it.
			affected[address.Reason] = append(affected[address.Reason], ip)
		}
		for _, first := range firsts {
			format := "%s: %s"
			if unheld {
				format = "No host holds %s. %s"
			}
			problems = append(problems, pool.Problem{Reason: first.Reason, Message: fmt.Sprintf(format, someOf(affected[first.Reason]), asSentence(first.Message))})
		}
	}
	return problems
}

func asSentence(text string) string { return strings.TrimSuffix(text, ".") + "." }

// unheardEnd ends the message of unheard, which others may follow in a condition.
const unheardEnd = " between the hosts."

// unheard says which ready hosts do not get each other's heartbeats, or returns "".
func (s *snapshot) unheard(hosts []v1alpha1.ProviderHost) string {
	isReady := func(name string) bool { host := findHost(hosts, name); return host != nil && host.Ready }
	var pairs []string
	var ports []uint16
	for _, pair := range s.pool.Unheard {
		if isReady(pair.By) && isReady(pair.Host) {
			pairs = append(pairs, pair.By+" gets no heartbeats from "+pair.Host)
			for _, host := range remoteHosts(s.hosts) {
				if host.Name == pair.By {
					ports = append(ports, host.Address.Port())
				}
			}
		}
	}
	if len(pairs) > 0 {
		slices.Sort(ports)
		return fmt.Sprintf("%s. Open UDP port %s", someOf(pairs), someOf(slices.Compact(ports))) + unheardEnd
	}
	// The last leader's finding stands until this one has its own.
	if was := meta.FindStatusCondition(s.object.Status.Conditions, v1alpha1.ConditionDegraded); !s.pool.complete && was != nil && was.Reason == v1alpha1.ReasonHostsUnheard {
		finding, _, _ := strings.Cut(was.Message, unheardEnd)
		return finding + unheardEnd
	}
	return ""
}

// someOf lists the first few items, and counts the rest.
func someOf[T any](items []T) string {
	const limit = 3
	var names []string
	for _, item := range items[:min(len(items), limit)] {
		names = append(names, fmt.Sprint(item))
	}
	if len(items) > limit {
		return fmt.Sprintf("%s and %d more", strings.Join(names, ", "), len(items)-limit)
	}
	return strings.Join(names, ", ")
}
