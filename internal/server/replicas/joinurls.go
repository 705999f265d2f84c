package replicas

import (
	"net"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/peer-apiserver/peer-apiserver/internal/apilevel"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// joinLevel is the first API level at which a replica answers joins and accepts joined machines.
const joinLevel apilevel.Level = 2

// maxDownReplicas bounds the URLs of replicas that are down, and may be gone for good. A machine that
// changes replica loses a sixth of its lease's duration on each address that is silent.
const maxDownReplicas = 2

// JoinURLs knows where machines can join and renew.
type JoinURLs struct {
	configured []string
	self       string
	others     atomic.Pointer[[]string] // nil until SetOthers
}

// NewJoinURLs knows only this replica until SetOthers is called.
func NewJoinURLs(config *options.Config) *JoinURLs {
	j := &JoinURLs{self: "https://" + config.PeerAddress()}
	for _, url := range config.JoinURLs {
		j.configured = append(j.configured, strings.TrimSuffix(url, "/"))
	}
	return j
}

// Current returns --join-urls, or else the URLs of this replica and the others. It makes no request.
func (j *JoinURLs) Current() []string {
	if urls := j.Complete(); urls != nil {
		return urls
	}
	return []string{j.self}
}

// Complete is Current, or nil while the other replicas are unknown. A joined machine then keeps the
// URLs that it has, and is not left with only this replica's.
func (j *JoinURLs) Complete() []string {
	if len(j.configured) > 0 {
		return slices.Clone(j.configured)
	}
	if others := j.others.Load(); others != nil {
		return append([]string{j.self}, *others...)
	}
	return nil
}

// SetOthers takes the PeerEndpoints of the other replicas. Those that went down last stay listed while
// their PeerEndpoints linger: they may only be restarting, and a machine keeps a list for hours.
func (j *JoinURLs) SetOthers(replicas []v1alpha1.PeerEndpoint) {
	var live, down []v1alpha1.PeerEndpoint
	for _, replica := range replicas {
		switch lease := replica.Status.Lease; {
		case lease == nil, apilevel.Of(replica.Annotations, lease.Holder) < joinLevel, addressOf(replica) == "":
		case lease.EndTime == nil:
			live = append(live, replica)
		default:
			down = append(down, replica)
		}
	}
	slices.SortFunc(down, func(a, b v1alpha1.PeerEndpoint) int {
		return b.Status.Lease.EndTime.Compare(a.Status.Lease.EndTime.Time)
	})
	urls := slices.Concat(sortedURLs(live), sortedURLs(down[:min(len(down), maxDownReplicas)]))
	j.others.Store(new(urls[:min(len(urls), options.MaxJoinURLs-1)]))
}

func sortedURLs(replicas []v1alpha1.PeerEndpoint) (urls []string) {
	for _, replica := range replicas {
		urls = append(urls, "https://"+addressOf(replica))
	}
	slices.Sort(urls)
	return urls
}

// addressOf returns the host and port in a replica's PeerEndpoint, or "".
func addressOf(replica v1alpha1.PeerEndpoint) string {
	if len(replica.Spec.Addresses) == 0 || len(replica.Spec.Ports) == 0 {
		return ""
	}
	return net.JoinHostPort(replica.Spec.Addresses[0], strconv.Itoa(int(replica.Spec.Ports[0].Port)))
}

// HoldsLease says whether a replica's PeerEndpoint shows it running.
func HoldsLease(replica v1alpha1.PeerEndpoint) bool {
	return replica.Status.Lease != nil && replica.Status.Lease.EndTime == nil
}
