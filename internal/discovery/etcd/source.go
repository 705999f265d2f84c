// Package etcd discovers the members of an etcd cluster from its member list.
package etcd

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/status"

	"github.com/peer-apiserver/peer-apiserver/internal/discovery"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset"
)

const (
	portClient = "client"
	portPeer   = "peer"

	annotationMemberName = v1alpha1.GroupName + "/etcd-member-name"
	annotationClientURL  = v1alpha1.GroupName + "/etcd-client-url"
	annotationClusterID  = v1alpha1.GroupName + "/etcd-cluster-id"

	listTimeout = 2 * time.Second
)

// New returns the loop for one term, which writes through the loopback client. It makes no request.
func New(client clientset.Interface, cluster *Cluster) *discovery.Loop {
	return discovery.New(discovery.Config{
		Client:      client,
		Source:      newSource(cluster),
		Role:        v1alpha1.RoleEtcd,
		Annotations: []string{annotationMemberName, annotationClientURL, annotationClusterID},
		ListPeriod:  time.Second,
		// A removed member's ID never returns, so there is nothing to wait for.
		KeepGone: 0,
	})
}

type source struct {
	Cluster
	resolve func(ctx context.Context, host string) ([]netip.Addr, error)

	// last is the list that was last accepted, nil at first.
	last *memberList
}

func newSource(cluster *Cluster) *source {
	return &source{Cluster: *cluster, resolve: func(ctx context.Context, host string) ([]netip.Addr, error) {
		return net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	}}
}

// memberList is one server's member list.
type memberList struct {
	from      target
	clusterID string
	members   []*etcdserverpb.Member
	err       error
}

// List asks the server that answered last, and failing that all that it knows of.
func (s *source) List(ctx context.Context, known []discovery.Member) ([]discovery.Member, error) {
	var got memberList
	if s.last != nil {
		got = s.listFrom(ctx, s.last.from)
	}
	if s.last == nil || got.err != nil || got.clusterID != s.last.clusterID {
		if got = s.listFromAny(ctx, known); got.err != nil {
			return nil, got.err
		}
	}
	s.last = &got
	return s.describeAll(ctx, got, known), nil
}

// listFromAny prefers the cluster that was followed so far, because the address of a
// replaced member may now belong to another. Otherwise the seeds decide,
// so a restore from a snapshot or a change of the flag is followed.
func (s *source) listFromAny(ctx context.Context, known []discovery.Member) memberList {
	answers := make([]memberList, len(s.seeds)+len(known))
	var asking sync.WaitGroup
	for i, seed := range s.seeds {
		asking.Go(func() { answers[i] = s.listFrom(ctx, seed) })
	}
	for i, member := range known {
		got := &answers[len(s.seeds)+i]
		t, ok := targetOf(member)
		if !ok {
			got.err = fmt.Errorf("%s: it has not started", member.Name)
			continue
		}
		asking.Go(func() {
			if *got = s.listFrom(ctx, t); got.err == nil && got.clusterID != member.Annotations[annotationClusterID] {
				got.err = fmt.Errorf("%s: it now belongs to cluster %s", t, got.clusterID)
			}
		})
	}
	asking.Wait()

	for _, got := range answers {
		if got.err == nil && s.last != nil && got.clusterID == s.last.clusterID {
			return got
		}
	}
	var errs []error
	for _, got := range answers {
		if got.err == nil {
			return got
		}
		errs = append(errs, got.err)
	}
	return memberList{err: errors.Join(errs...)}
}

func (s *source) listFrom(ctx context.Context, t target) memberList {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	connection, err := s.dialer.dial(ctx, t)
	if err != nil {
		return memberList{err: fmt.Errorf("%s: %w", t, err)}
	}
	defer func() { _ = connection.Close() }()
	// Linearizable, or a member that is cut off would return a stale list.
	response, err := etcdserverpb.NewClusterClient(connection).MemberList(ctx, &etcdserverpb.MemberListRequest{Linearizable: true})
	if err != nil {
		return memberList{err: fmt.Errorf("%s: %s", t, status.Convert(err).Message())}
	}
	return memberList{from: t, clusterID: fmt.Sprintf("%x", response.GetHeader().GetClusterId()), members: response.GetMembers()}
}
