//go:build e2e && benchmark

package benchmark_test

import (
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// bareHandshakes returns how long that many peers take to connect to a server that does nothing but
// mutual TLS. Both ends run in this process, on all cores, with certificates like a fleet's.
func bareHandshakes(t *testing.T, count int) time.Duration {
	cas, err := pki.Open(framework.TempDir(t), time.Now())
	framework.Must(t, err)
	issue := func(role pki.Role, subject pki.Subject) []tls.Certificate {
		pair, err := cas[role].Issue(subject, time.Hour)
		framework.Must(t, err)
		certificate, err := tls.X509KeyPair(pair.Cert, pair.Key)
		framework.Must(t, err)
		return []tls.Certificate{certificate}
	}
	peers, roots := make([]*tls.Config, count), cas[pki.Serving].Pool()
	for i := range peers {
		peers[i] = &tls.Config{RootCAs: roots, Certificates: issue(pki.PeerRole, pki.Peer{Namespace: namespace, Name: fmt.Sprint("peer-", i)}.Subject())}
	}
	listener, err := tls.Listen("tcp", framework.HostPort(framework.Loopback, 0), &tls.Config{
		Certificates: issue(pki.Serving, pki.Subject{Name: "server", Hosts: []string{framework.Loopback}}),
		ClientAuth:   tls.RequireAndVerifyClientCert, ClientCAs: cas[pki.PeerRole].Pool(),
	})
	framework.Must(t, err)
	defer listener.Close()
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				_, _ = conn.Write([]byte{0})
			}()
		}
	}()

	began := time.Now()
	forEach(t, count, func(i int) error {
		conn, err := tls.DialWithDialer(&net.Dialer{Timeout: framework.Timeout}, "tcp", listener.Addr().String(), peers[i])
		if err != nil {
			return err
		}
		defer conn.Close()
		// In TLS 1.3 the client finishes first. The byte shows that the server has accepted it.
		_, err = io.ReadFull(conn, make([]byte, 1))
		return err
	})
	return time.Since(began)
}
