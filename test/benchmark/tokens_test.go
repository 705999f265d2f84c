//go:build e2e && benchmark

package benchmark_test

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/benchmark/fleet"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// tokenStorm has as many peers join with one token, all at once, as the site has already.
func tokenStorm(t *testing.T) figures {
	size, measured := fleetOf(1000), figures{}
	s := startSite(t, currentBuild(t).server, size)
	s.startFleet(t, currentBuild(t).fleet, true).join(t, s.issue(t, size, shortLease))
	framework.Must(t, s.awaitJoined(t, size))
	measured["token/expiries-before"] = s.watch.takeFalseExpiries()

	newcomers, token, dir := s.startFleet(t, currentBuild(t).fleet, true), s.invite(t, size), framework.TempDir(t)
	end := s.phase(t, measured, "token", 5)
	began, certified, results := time.Now(), make([]time.Time, size), make(chan error, size)
	for n := range size {
		name := fmt.Sprint("joined-", n)
		machine := fleet.Machine{Name: name, Token: token, StateDir: filepath.Join(dir, name), ServingCA: s.servingCA}
		go func() {
			err := newcomers.client.Call("Machines.Join", machine, &fleet.None{})
			if certified[n] = time.Now(); err == nil {
				address := netip.AddrFrom4([4]byte{127, 2, byte(n >> 8), byte(n)}).String()
				peer := fleet.Peer{Name: name, Kubeconfig: machine.StateDir, Labels: s.labelsOf(0), Lease: shortLease, Address: address}
				err = newcomers.client.Call("Fleet.Join", peer, &fleet.None{})
			}
			results <- err
		}()
	}
	for timeout, n := time.After(stormLimit), 0; n < size; n++ {
		select {
		case err := <-results:
			framework.Must(t, err)
		case <-timeout:
			t.Fatalf("only %d of %d peers joined in %v", n, size, stormLimit)
		}
	}
	measured["token/last-certificate"] = slices.MaxFunc(certified, time.Time.Compare).Sub(began).Seconds()
	ready, err := s.awaitHealthy(t, stormLimit)
	end()
	measured["token-ready"] = ready.Sub(began).Seconds()
	if err == nil {
		err = s.awaitJoined(t, 2*size)
	}
	measured["token-expiries"] = s.watch.takeFalseExpiries()
	if err != nil {
		measured.discard(err, "token-*")
	}
	return measured
}

// invite returns a token for peers of the first binding.
func (s *site) invite(t *testing.T, uses int) string {
	secret := join.NewSecret()
	invitation, err := s.Peering.Invitations(namespace).Create(t.Context(), &v1alpha1.Invitation{
		ObjectMeta: metav1.ObjectMeta{Name: "fleet"},
		Spec: v1alpha1.InvitationSpec{
			Role: v1alpha1.CredentialRolePeer, SecretHash: join.HashSecret(secret), Uses: int32(uses), Limits: v1alpha1.PeerLimits{Labels: s.labelsOf(0)},
		},
	}, metav1.CreateOptions{})
	framework.Must(t, err)
	return join.Token{
		Role: invitation.Spec.Role, Namespace: namespace, Invitation: invitation.Name, Secret: secret,
		CAHash: invitation.Status.CAHash, ServerURLs: invitation.Status.ServerURLs,
	}.Encode()
}
