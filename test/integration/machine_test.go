package integration

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// machineConfig returns what a program would join with, after "kubectl peering invite".
func (c joinCalls) machineConfig(name string, spec v1alpha1.InvitationSpec) join.Config {
	request := c.newToken(spec)
	invitation, err := c.api().Invitations(c.name).Get(c.Context(), request.Invitation, metav1.GetOptions{})
	must(c.T, err)
	token := join.Token{
		Role: request.Role, Namespace: c.name, Invitation: request.Invitation, Secret: request.Secret,
		CAHash: invitation.Status.CAHash, ServerURLs: []string{c.server.config.Host},
	}
	return join.Config{Flags: join.Flags{Token: token.Encode()}, Dir: c.TempDir(), Role: request.Role, Name: name}
}

// startMachine returns once the machine has a certificate to work with, or has been refused.
func (c joinCalls) startMachine(config join.Config) (_ *join.Machine, stop func(), refusal error) {
	m, err := join.Open(c.Context(), config)
	must(c.T, err)
	ctx, cancel := context.WithTimeout(c.Context(), 2*waitTimeout)
	result := make(chan error, 2)
	var running sync.WaitGroup
	running.Go(func() {
		result <- errors.Join(m.Run(ctx, func(ctx context.Context, _ pki.Machine) {
			result <- nil
			<-ctx.Done()
		}), ctx.Err())
	})
	stop = func() {
		cancel()
		running.Wait()
		m.Close()
	}
	c.Cleanup(stop)
	return m, stop, <-result
}

func TestAMachineIsToldThePrefixThatItsNameNeeds(t *testing.T) {
	t.Parallel()
	c := joinCalls{shared.newNamespace(t)}
	config := c.machineConfig("db-1", v1alpha1.InvitationSpec{NamePrefix: "web-"})
	_, stop, err := c.startMachine(config)
	wantError(t, err, nil, `"db-1"`, `"web-"`, "--name")
	stop()
	config.Name = "web-1"
	_, _, err = c.startMachine(config)
	must(t, err)
	c.credential("web-1")
}

func TestAMachineFollowsItsServer(t *testing.T) {
	t.Parallel()
	s := newServer(t, func(o *options.Options) { o.MachineCertificateLifetime = 3 * time.Second })
	c := joinCalls{s.newNamespace(t)}
	moved := c.machineConfig("moved", v1alpha1.InvitationSpec{})
	forgotten := c.machineConfig("forgotten", v1alpha1.InvitationSpec{})
	var end time.Time
	for _, config := range []join.Config{moved, forgotten} {
		m, stop, err := c.startMachine(config)
		must(t, err)
		stop()
		end = m.Certificate().Leaf.NotAfter
	}
	oldKey := c.credential("forgotten").Spec.KeyHash
	c.deleteCredential("forgotten")

	// While the machines are off their certificates expire, and the server comes back at another port.
	var announced string
	s.tweak = func(o *options.Options) {
		o.MachineCertificateLifetime = 20 * time.Second
		announced = fmt.Sprintf("https://localhost:%d", o.API.SecureServing.Listener.Addr().(*net.TCPAddr).Port)
		o.JoinURLs = []string{announced}
	}
	s.restart(t)
	time.Sleep(time.Until(end.Add(time.Second)))

	t.Log("A new token tells a machine where the server is, and is not used up.")
	moved.Flags = c.machineConfig("", v1alpha1.InvitationSpec{}).Flags
	joinTime := c.credential("moved").Spec.JoinTime
	m, stop, err := c.startMachine(moved)
	must(t, err)
	if urls := m.Transport().URLs(); len(urls) != 1 || urls[0].String() != announced || !c.credential("moved").Spec.JoinTime.Equal(&joinTime) {
		t.Errorf("it has the URLs %v, and %+v", urls, c.credential("moved"))
	}
	stop()

	t.Log("After a start, a renewal makes a lost Credential again.")
	c.deleteCredential("moved")
	moved.Flags = join.Flags{}
	_, _, err = c.startMachine(moved)
	must(t, err)
	eventually(t, func() error {
		_, err := c.api().Credentials(c.name).Get(t.Context(), "moved", metav1.GetOptions{})
		return err
	})

	t.Log("A certificate that has expired and has no Credential needs a token.")
	forgotten.Flags, forgotten.Servers = join.Flags{}, []string{announced}
	_, stop, err = c.startMachine(forgotten)
	wantError(t, err, nil, "can no longer be renewed", "--join")
	stop()
	forgotten.Flags = c.machineConfig("", v1alpha1.InvitationSpec{}).Flags
	_, _, err = c.startMachine(forgotten)
	must(t, err)
	if c.credential("forgotten").Spec.KeyHash == oldKey {
		t.Error("it joined again with its old key")
	}
}
