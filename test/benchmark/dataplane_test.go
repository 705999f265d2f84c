//go:build e2e && benchmark

package benchmark_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const (
	streams = 4
	mebi    = 1 << 20

	// A client sends one of these bytes. The backend answers ping with that byte and closes, and download with
	// a mebibyte.
	ping, download = 'p', 'd'
)

// balancer is a running load balancer. api is nil for plain HAProxy.
type balancer struct {
	address string
	process *framework.Process
	api     *rest.Config
}

func startProxy(t *testing.T, backendPort int) balancer {
	server := framework.StartServer(t, framework.ServerOptions{})
	_, err := server.Peering.PeerEndpoints(namespace).Create(t.Context(), localPeer("backend", backendPort), metav1.CreateOptions{})
	framework.Must(t, err)
	return balancer{address: listen(t, server), process: server.Process, api: server.Direct.Config}
}

// startHAProxy runs HAProxy in its fastest configuration: no log, no health checks, and splicing.
func startHAProxy(t *testing.T, backendPort int) balancer {
	address := framework.HostPort(framework.Loopback, framework.FreePort())
	config := framework.WriteFile(t, "haproxy.cfg", fmt.Sprintf(`global
  maxconn 4000
  tune.pipesize %d
listen lb
  mode tcp
  option splice-auto
  timeout connect 5s
  timeout client 1m
  timeout server 1m
  bind %s
  server backend %s
`, mebi, address, framework.HostPort(framework.Loopback, backendPort)))
	process := framework.Start(t, framework.Command{Path: framework.Tool(t, "haproxy", ""), Args: []string{"-db", "-f", config}})
	return balancer{address: address, process: process}
}

func startBareRelay(t *testing.T, backendPort int) balancer {
	address := framework.HostPort(framework.Loopback, framework.FreePort())
	return balancer{address: address, process: framework.Start(t, framework.Command{
		Path: framework.Build(t, "./test/benchmark/barerelay"), Args: []string{address, framework.HostPort(framework.Loopback, backendPort)},
	})}
}

// connectionFloor keeps only dataPlane's figure for CPU time, under a row of its own.
func connectionFloor(start func(*testing.T, int) balancer) func(*testing.T) figures {
	return func(t *testing.T) figures {
		return figures{"bare-connections-cpu": dataPlane(start)(t)["proxy-connections-cpu"]}
	}
}

func dataPlane(start func(*testing.T, int) balancer) func(*testing.T) figures {
	return func(t *testing.T) figures {
		lb := start(t, startSource(t))
		dial := func() (net.Conn, error) {
			conn, err := net.DialTimeout("tcp", lb.address, 10*time.Second)
			if err != nil {
				return nil, err
			}
			return conn, conn.SetDeadline(time.Now().Add(time.Minute))
		}
		connect := func() error {
			conn, err := dial()
			if err != nil {
				return err
			}
			// Reading to the end makes the other side close first, so the clients keep no ports in TIME_WAIT.
			_, writeErr := conn.Write([]byte{ping})
			answer, readErr := io.ReadAll(conn)
			if err := errors.Join(writeErr, readErr, conn.Close()); err != nil || len(answer) != 1 {
				return fmt.Errorf("got %q (error: %w)", answer, err)
			}
			return nil
		}
		framework.Eventually(t, "traffic to flow", connect)

		var downloads []func() error
		for range streams {
			conn, err := dial()
			framework.Must(t, err)
			t.Cleanup(func() { _ = conn.Close() })
			buffer := make([]byte, mebi)
			downloads = append(downloads, func() error {
				_, writeErr := conn.Write([]byte{download})
				_, readErr := io.ReadFull(conn, buffer)
				return errors.Join(writeErr, readErr)
			})
		}
		measured, involved := figures{}, programs{"balancer": lb.process}
		measured.rate(t, "proxy-throughput", downloads, involved)
		defer profile(t, lb.api, "proxy-connections", 4)()
		measured.rate(t, "proxy-connections", slices.Repeat([]func() error{connect}, clients), involved)
		measured["proxy-connections-cpu"] = 1e6 / measured["proxy-connections/balancer"]
		return measured
	}
}

func startSource(t *testing.T) (port int) {
	port = framework.FreePort()
	listener, err := net.Listen("tcp", framework.HostPort(framework.Loopback, port))
	framework.Must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	payload := make([]byte, mebi)
	serve := func(conn net.Conn) {
		defer func() { _ = conn.Close() }()
		for request := make([]byte, 1); ; {
			if _, err := conn.Read(request); err != nil {
				return
			}
			if request[0] == ping {
				_, _ = conn.Write(request)
				return
			}
			_, _ = conn.Write(payload)
		}
	}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go serve(conn)
		}
	}()
	return port
}
