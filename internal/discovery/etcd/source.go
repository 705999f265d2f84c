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

// Config describes the discovery of etcd members.
type Config struct {
	// Client is the loopback client.
	Client  clientset.Interface
	Options *Options
}

// New returns the loop for one term. It makes no request.
func New(config Config) (*discovery.Loop, error) {
	source, err := newSource(config.Options)
	if err != nil {
		return nil, err
	}
	return discovery.New(discovery.Config{
		Client:      config.Client,
		Source:      source,
		Role:        v1alpha1.RoleEtcd,
		Annotations: []string{annotationMemberName, annotationClientURL, annotationClusterID},
		ListPeriod:  time.Second,
		// A removed member's ID never returns, so there is nothing to wait for.
		KeepGone: 0,
	}), nil
}

type source struct {
	dialer  dialer
	seeds   []target
	resolve func(ctx context.Context, host string) ([]netip.Addr, error)

	// last is the answer that was last believed, nil at first.
	last *answer
}

func newSource(options *Options) (*source, error) {
	dialer, err := options.newDialer()
	if err != nil {
		return nil, err
	}
	s := &source{
		dialer: dialer,
		resolve: func(ctx context.Context, host string) ([]netip.Addr, error) {
			return net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		},
	}
	for _, server := range options.Servers {
		seed, err := parseSeed(server, options.hasTLSFiles())
		if err != nil {
			return nil, fmt.Errorf("--discover-etcd-servers: %w", err)
		}
		s.seeds = append(s.seeds, seed)
	}
	return s, nil
}

// answer is one server's member list.
type answer struct {
	from      target
	clusterID string
	members   []*etcdserverpb.Member
	err       error
}

// List asks the server that answered last, and failing that all that it knows of.
func (s *source) List(ctx context.Context, known []discovery.Member) ([]discovery.Member, error) {
	var got answer
	if s.last != nil {
		got = s.ask(ctx, s.last.from)
	}
	if s.last == nil || got.err != nil || got.clusterID != s.last.clusterID {
		if got = s.askAll(ctx, known); got.err != nil {
			return nil, got.err
		}
	}
	s.last = &got
	return s.describeAll(ctx, got, known), nil
}

// askAll prefers the cluster that was followed so far, because the address of a
// replaced member may now belong to another. Otherwise the seeds are believed,
// so a restore from a snapshot or a change of the flag is followed.
func (s *source) askAll(ctx context.Context, known []discovery.Member) answer {
	answers := make([]answer, len(s.seeds)+len(known))
	var asking sync.WaitGroup
	for i, seed := range s.seeds {
		asking.Go(func() { answers[i] = s.ask(ctx, seed) })
	}
	for i, member := range known {
		got := &answers[len(s.seeds)+i]
		t, ok := targetOf(member)
		if !ok {
			got.err = fmt.Errorf("%s: it has not started", member.Name)
			continue
		}
		asking.Go(func() {
			if *got = s.ask(ctx, t); got.err == nil && got.clusterID != member.Annotations[annotationClusterID] {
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
	return answer{err: errors.Join(errs...)}
}

func (s *source) ask(ctx context.Context, t target) answer {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	connection, err := s.dialer.dial(ctx, t)
	if err != nil {
		return answer{err: fmt.Errorf("%s: %w", t, err)}
	}
	defer func() { _ = connection.Close() }()
	// Linearizable, or a member that is cut off would answer with the past.
	response, err := etcdserverpb.NewClusterClient(connection).MemberList(ctx, &etcdserverpb.MemberListRequest{Linearizable: true})
	if err != nil {
		return answer{err: fmt.Errorf("%s: %s", t, status.Convert(err).Message())}
	}
	return answer{from: t, clusterID: fmt.Sprintf("%x", response.GetHeader().GetClusterId()), members: response.GetMembers()}
}
