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

// JoinURLs knows where machines can join and renew.
type JoinURLs struct {
	configured []string
	self       string
	others     atomic.Pointer[[]string]
}

// NewJoinURLs knows only this replica until SetOthers is called.
func NewJoinURLs(config *options.Config) *JoinURLs {
	j := &JoinURLs{self: "https://" + config.PeerAddress()}
	for _, url := range config.JoinURLs {
		j.configured = append(j.configured, strings.TrimSuffix(url, "/"))
	}
	j.others.Store(new([]string))
	return j
}

// Current returns --join-urls, or else the URLs of this replica and the other live ones. It makes no request.
func (j *JoinURLs) Current() []string {
	if len(j.configured) > 0 {
		return slices.Clone(j.configured)
	}
	return append([]string{j.self}, *j.others.Load()...)
}

// SetOthers takes the PeerEndpoints of the other replicas.
func (j *JoinURLs) SetOthers(replicas []v1alpha1.PeerEndpoint) {
	var urls []string
	for _, replica := range replicas {
		lease, spec := replica.Status.Lease, replica.Spec
		live := lease != nil && lease.EndTime == nil && lease.State != v1alpha1.LeaseStateReleased
		if live && apilevel.Of(replica.Annotations, lease.Holder) >= joinLevel && len(spec.Addresses) > 0 && len(spec.Ports) > 0 {
			urls = append(urls, "https://"+net.JoinHostPort(spec.Addresses[0], strconv.Itoa(int(spec.Ports[0].Port))))
		}
	}
	slices.Sort(urls)
	j.others.Store(new(urls[:min(len(urls), options.MaxJoinURLs-1)]))
}
