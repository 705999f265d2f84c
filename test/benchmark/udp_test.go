//go:build e2e && benchmark

package benchmark_test

import (
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"slices"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// queryBytes is about the size of a DNS query.
const queryBytes = 64

// udpRelay is a running relay. It has one address for clients that keep their socket, and one for those that do not.
type udpRelay struct {
	lasting, oneOff string
	process         *framework.Process
	api             *rest.Config
}

func startUDPRelay(t *testing.T, backendPort int) udpRelay {
	server := framework.StartServer(t, framework.ServerOptions{})
	peer, binding := localPeer("backend", backendPort), framework.NewBinding("udp", "")
	port := &binding.Spec.Ports[0]
	binding.Spec.PeerSelector, port.Protocol, port.TargetPort = &metav1.LabelSelector{}, v1alpha1.ProtocolUDP, new(intstr.FromInt(backendPort))
	_, peerErr := server.Peering.PeerEndpoints(namespace).Create(t.Context(), peer, metav1.CreateOptions{})
	_, bindingErr := server.Peering.LBBindings(namespace).Create(t.Context(), binding, metav1.CreateOptions{})
	framework.Must(t, errors.Join(peerErr, bindingErr))
	address := framework.HostPort(framework.Loopback, int(port.Port))
	return udpRelay{lasting: address, oneOff: address, process: server.Process, api: server.Direct.Config}
}

// startNginx gives nginx the faster setting for each kind of client: it keeps a session, or ends it with the first answer.
func startNginx(t *testing.T, backendPort int) udpRelay {
	program, dir := framework.Tool(t, "nginx", ""), framework.TempDir(t)
	lasting, oneOff := framework.HostPort(framework.Loopback, framework.FreePort()), framework.HostPort(framework.Loopback, framework.FreePort())
	config := framework.WriteFile(t, "nginx.conf", fmt.Sprintf(`load_module %[1]s/../usr/lib/nginx/modules/ngx_stream_module.so;
daemon off;
user root;
worker_processes auto;
pid %[2]s/nginx.pid;
error_log stderr;
events { worker_connections 8000; multi_accept on; }
stream {
  server { listen %[3]s udp reuseport; proxy_pass %[5]s; }
  server { listen %[4]s udp reuseport; proxy_pass %[5]s; proxy_responses 1; }
}
`, filepath.Dir(program), dir, lasting, oneOff, framework.HostPort(framework.Loopback, backendPort)))
	framework.Start(t, framework.Command{Path: program, Args: []string{"-e", "stderr", "-p", dir, "-c", config}})
	return udpRelay{lasting: lasting, oneOff: oneOff}
}

func datagrams(start func(*testing.T, int) udpRelay) func(*testing.T) figures {
	return func(t *testing.T) figures {
		relay := start(t, startEcho(t))
		query := func(conn net.Conn) error {
			var datagram [queryBytes]byte
			deadlineErr := conn.SetDeadline(time.Now().Add(5 * time.Second))
			_, writeErr := conn.Write(datagram[:])
			if n, readErr := conn.Read(datagram[:]); n != queryBytes {
				return fmt.Errorf("got %d bytes: %w", n, errors.Join(deadlineErr, writeErr, readErr))
			}
			return nil
		}
		queryOnce := func() error {
			conn, err := net.Dial("udp", relay.oneOff)
			if err != nil {
				return err
			}
			return errors.Join(query(conn), conn.Close())
		}
		framework.Eventually(t, "traffic to flow", queryOnce)

		var lasting []func() error
		for range clients {
			conn, err := net.Dial("udp", relay.lasting)
			framework.Must(t, err)
			t.Cleanup(func() { _ = conn.Close() })
			lasting = append(lasting, func() error { return query(conn) })
		}
		measured, involved := figures{}, programs{}
		if relay.process != nil {
			involved["balancer"] = relay.process
		}
		for _, row := range []struct {
			name    string
			workers []func() error
		}{{"udp-queries", lasting}, {"udp-one-off", slices.Repeat([]func() error{queryOnce}, clients)}} {
			saved := profile(t, relay.api, row.name, 4)
			measured.rate(t, row.name, row.workers, involved)
			saved()
		}
		return measured
	}
}

func startEcho(t *testing.T) (port int) {
	port = framework.FreePort()
	conn, err := net.ListenUDP("udp", &net.UDPAddr{IP: net.ParseIP(framework.Loopback), Port: port})
	framework.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	go func() {
		for datagram := make([]byte, queryBytes); ; {
			n, from, err := conn.ReadFromUDPAddrPort(datagram)
			if err != nil {
				return
			}
			_, _ = conn.WriteToUDPAddrPort(datagram[:n], from)
		}
	}()
	return port
}
