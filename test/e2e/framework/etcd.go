//go:build e2e

package framework

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// Etcd is an etcd cluster that speaks plain HTTP.
type Etcd struct {
	Members []*EtcdMember
}

// EtcdMember is one etcd process.
type EtcdMember struct {
	*Process
	ClientURL, PeerURL string
}

// EtcdOptions configures one member. The zero value is a member on loopback.
type EtcdOptions struct {
	// Address defaults to that of Host, or else to loopback.
	Address string
	Host    *Host
	// Flags, as --name=value, are added to the default flags and override those with the same name.
	Flags []string
}

// StartEtcd starts a cluster of the given members, or of one if none is given,
// and waits until it is healthy.
func StartEtcd(t testing.TB, members ...EtcdOptions) *Etcd {
	t.Helper()
	if len(members) == 0 {
		members = []EtcdOptions{{}}
	}
	e := &Etcd{}
	for _, options := range members {
		e.allocateMember(options)
	}
	for i, options := range members {
		e.start(t, i, "new", options)
	}
	for _, member := range e.Members {
		member.WaitReady(t)
	}
	return e
}

// AddLearner adds a learner to the cluster, starts it, and returns it with its ID.
func (e *Etcd) AddLearner(t testing.TB, options EtcdOptions) (*EtcdMember, uint64) {
	t.Helper()
	client := e.Client(t)
	member := e.allocateMember(options)
	var added *clientv3.MemberAddResponse
	// etcd refuses new members until the present ones have been connected for a while.
	Eventually(t, "etcd to accept a learner", func() (err error) {
		added, err = client.MemberAddAsLearner(t.Context(), []string{member.PeerURL})
		return err
	})
	e.start(t, len(e.Members)-1, "existing", options)
	return member, added.Member.ID
}

func (e *Etcd) allocateMember(options EtcdOptions) *EtcdMember {
	address := addressOf(options.Address, options.Host)
	member := &EtcdMember{
		ClientURL: "http://" + HostPort(address, FreePort()),
		PeerURL:   "http://" + HostPort(address, FreePort()),
	}
	e.Members = append(e.Members, member)
	return member
}

func (e *Etcd) start(t testing.TB, index int, state string, options EtcdOptions) {
	t.Helper()
	var cluster []string
	for i, member := range e.Members {
		cluster = append(cluster, fmt.Sprintf("etcd-%d=%s", i, member.PeerURL))
	}
	member, name := e.Members[index], fmt.Sprintf("etcd-%d", index)
	command := Command{Name: name, Path: Build(t, "./test/e2e/framework/etcd"), Host: options.Host, Args: []string{
		"--name=" + name,
		"--data-dir=" + TempDir(t),
		"--listen-client-urls=" + member.ClientURL,
		"--advertise-client-urls=" + member.ClientURL,
		"--listen-peer-urls=" + member.PeerURL,
		"--initial-advertise-peer-urls=" + member.PeerURL,
		"--initial-cluster=" + strings.Join(cluster, ","),
		"--initial-cluster-state=" + state,
		"--log-level=warn",
	}}
	command.SetFlags(options.Flags...)
	member.Process = Start(t, command)
}

// WaitReady waits until the member is part of a cluster with a leader.
func (m *EtcdMember) WaitReady(t testing.TB) {
	t.Helper()
	client := &http.Client{Timeout: 5 * time.Second}
	m.Await(t, m.Name+" to be healthy", func() error {
		_, err := Get(client, m.ClientURL+"/health")
		return err
	})
}

// URLs returns the members' client URLs.
func (e *Etcd) URLs() []string {
	var urls []string
	for _, member := range e.Members {
		urls = append(urls, member.ClientURL)
	}
	return urls
}

// Client returns a client for the members added so far.
func (e *Etcd) Client(t testing.TB) *clientv3.Client {
	t.Helper()
	client, err := clientv3.New(clientv3.Config{Endpoints: e.URLs()})
	Must(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func addressOf(address string, host *Host) string {
	switch {
	case address != "":
		return address
	case host != nil:
		return host.Address
	default:
		return Loopback
	}
}
