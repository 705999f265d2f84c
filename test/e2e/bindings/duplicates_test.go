//go:build e2e

package bindings

import (
	"fmt"
	"maps"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestTwoPeersWithOneAddressTakeOneShare(t *testing.T) {
	for name, provider := range map[string]func(*testing.T) string{
		"proxy": func(*testing.T) string { return "proxy: {}" },
		"haproxy": func(t *testing.T) string {
			return fmt.Sprintf("haproxy: {stateDir: %q}", framework.HAProxyIn(t, framework.TempDir(t)))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := framework.StartServer(t, framework.ServerOptions{ProviderConfig: "providers: [{name: lb, " + provider(t) + "}]"})
			twice := framework.StartBackend(t, "twice", framework.NewAddress(t))
			createPeer(t, server, twice.Peer("web"))
			// The older peer wins, and creation times are in whole seconds. Without the wait, "again" would
			// win by name.
			time.Sleep(time.Second)
			again := twice.Peer("web")
			again.Name = "again"
			createPeer(t, server, again)
			createPeer(t, server, framework.StartBackend(t, "once", framework.NewAddress(t)).Peer("web"))
			binding := framework.NewBinding("web", "web")
			binding.Spec.DrainTimeoutSeconds = new(int32(1))
			address := createBinding(t, server, binding)

			expectSkipped := func(peer string) {
				t.Helper()
				framework.Eventually(t, "equal shares", func() error {
					answers := map[string]int{}
					for range 12 {
						name, err := framework.Get(nil, "http://"+address)
						if err != nil {
							return err
						}
						answers[name]++
					}
					if !maps.Equal(answers, map[string]int{"once": 6, "twice": 6}) {
						return fmt.Errorf("the answers were %v", answers)
					}
					const template = "-o=jsonpath={.status.backends.ready} {.status.skipped[*]['name','reason']}"
					if got := server.Kubectl(t, "get", "lbbinding", "web", template); got != "2 "+peer+" DuplicateAddress" {
						return fmt.Errorf("status has %q", got)
					}
					return nil
				})
			}
			expectSkipped("again")

			server.Kubectl(t, "patch", "peerendpoint", "twice", "--type=merge", `-p={"spec":{"drain":true}}`)
			expectSkipped("twice")

			// When the older peer becomes the backend again, connections to the address that both peers share
			// must stay open.
			session := framework.OpenSession(t, address)
			if session.Backend != "twice" {
				session = framework.OpenSession(t, address)
			}
			server.Kubectl(t, "patch", "peerendpoint", "twice", "--type=merge", `-p={"spec":{"drain":false}}`)
			expectSkipped("again")
			framework.Consistently(t, 3*time.Second, "the open connection to work", func() error {
				session.Expect(t, "twice")
				return nil
			})
		})
	}
}
