//go:build e2e

package database

import (
	"errors"
	"io"
	"net"
	"os"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// The old primary goes on taking writes here, so only the label keeps clients away from it.
func TestDatabaseFailoverByLabelOutlastsTheAgents(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	start := func(name string) *member {
		m := &member{name: name, address: framework.NewAddress(t)}
		m.database = redis{}.start(t, m, nil)
		m.agent = framework.Start(t, s.agentCommand(name, "db", m.address, "--port=6379", "--delete-after-expiry=5s"))
		s.awaitPeer(name, v1alpha1.ReasonReady)
		return m
	}
	old, next := start("db-1"), start("db-2")
	label := func(m *member, change string) {
		s.server.Kubectl(t, "label", "peerendpoint", m.name, change, "--overwrite")
	}
	label(old, "role=primary")
	label(next, "role=replica")
	s.apply(framework.CodeWith(t, "docs/databases.md", "name: db-primary"))
	c := &cluster{site: s, engine: redis{}, primary: old}
	c.startWriters(redisPort, 50)
	c.keepWriting(0, providers...)
	s.awaitStatus("db-primary", v1alpha1.ReasonReady, v1alpha1.BackendCounts{Total: 1, Ready: 1})

	sessions := map[string]net.Conn{}
	for _, provider := range providers {
		sessions[provider] = openRedisSession(t, s.at(provider, redisPort))
	}
	label(old, "role-")
	for provider, w := range c.writers {
		s.server.Kubectl(t, "wait", "--for=jsonpath={.status.backends.total}=0", "lbbinding/"+bindingName("db-primary", provider))
		w.ban(old, "which had lost its role")
		if _, err := io.ReadAll(sessions[provider]); errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("%s keeps a connection to the old primary open", provider)
		}
	}
	label(next, "role=primary")
	c.primary = next
	c.keepWriting(0, providers...)
	registered := func(m *member) {
		s.awaitPeer(m.name, v1alpha1.ReasonReady)
		s.awaitStatus("db-primary", v1alpha1.ReasonReady, v1alpha1.BackendCounts{Total: 1, Ready: 1})
		c.keepWriting(time.Second, providers...)
	}

	for _, m := range []*member{old, next} {
		m.agent.Stop(t)
		s.awaitPeer(m.name, v1alpha1.ReasonReleased)
		m.agent.Start(t)
		registered(m)
	}

	// A frozen agent registers again by itself when it finds its peer gone.
	expire := func(m *member) {
		m.agent.Freeze(t)
		framework.Eventually(t, m.name+" to be deleted", func() error {
			if _, err := s.server.Peering.PeerEndpoints("default").Get(t.Context(), m.name, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
				return errors.Join(errors.New("it is still there"), err)
			}
			return nil
		})
		m.agent.Resume(t)
	}
	expire(old)
	registered(old)

	// The role goes with a deleted peer, so the primary stays out until the operator sets it again.
	expire(next)
	s.awaitPeer(next.name, v1alpha1.ReasonReady)
	s.awaitStatus("db-primary", v1alpha1.ReasonNoReadyBackends, v1alpha1.BackendCounts{})
	label(next, "role=primary")
	registered(next)
}

// openRedisSession returns a connection that has reached Redis. Its deadline is before the default drain timeout.
func openRedisSession(t *testing.T, hostPort string) net.Conn {
	conn, err := net.Dial("tcp", hostPort)
	framework.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	framework.Must(t, conn.SetDeadline(time.Now().Add(25*time.Second)))
	_, err = io.WriteString(conn, "PING\r\n")
	framework.Must(t, err)
	_, err = io.ReadFull(conn, make([]byte, len("+PONG\r\n")))
	framework.Must(t, err)
	return conn
}
