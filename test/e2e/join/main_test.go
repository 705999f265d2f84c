//go:build e2e

// Package join_test joins machines with the commands that "kubectl peering invite" prints. Each
// machine is a network namespace of its own.
package join_test

import (
	"flag"
	"io"
	"net"
	"net/http"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const (
	// namespace has the peers and bindings, and systemNamespace the balancer hosts.
	namespace       = "default"
	systemNamespace = "peer-system"
)

func TestMain(m *testing.M) {
	// The tests mostly wait, so more of them fit than there are cores.
	_ = flag.Set("test.parallel", "4")
	framework.Main(m)
}

// site adds what these tests share to a framework.Site.
type site struct{ *framework.Site }

// startStandalone starts one replica with its embedded etcd, or several on an external one.
func startStandalone(t *testing.T, replicas int, flags ...string) *site {
	t.Helper()
	return startSite(t, replicas, framework.ServerOptions{Flags: flags})
}

// startAggregated starts a host cluster and one replica.
func startAggregated(t *testing.T, flags ...string) *site {
	t.Helper()
	return startSite(t, 1, framework.ServerOptions{Kube: framework.StartKubeAPIServer(t, framework.KubeOptions{}), Flags: flags})
}

func startSite(t *testing.T, replicas int, options framework.ServerOptions) *site {
	t.Helper()
	return &site{framework.StartSite(t, replicas, options)}
}

// newMachine makes a machine on which an HTTP service answers with its name, at framework.ServicePort.
func newMachine(t *testing.T, name string) *framework.Machine {
	t.Helper()
	m := framework.NewMachine(t, name, framework.NewHost(t))
	var listener net.Listener
	framework.Must(t, m.Host.Do(func() (err error) {
		listener, err = net.Listen("tcp", framework.HostPort("", framework.ServicePort))
		return err
	}))
	service := &http.Server{ReadHeaderTimeout: framework.Timeout, Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, name)
	})}
	go func() { _ = service.Serve(listener) }()
	t.Cleanup(func() { _ = service.Close() })
	return m
}

// join runs the printed command on a new machine for each name, and waits until all are Ready.
func (s *site) join(t *testing.T, printed string, names ...string) (machines []*framework.Machine) {
	t.Helper()
	for _, name := range names {
		machines = append(machines, newMachine(t, name).Run(t, printed))
	}
	s.AwaitReady(t, machines...)
	return machines
}
