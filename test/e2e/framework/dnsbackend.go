//go:build e2e

package framework

import (
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/miekg/dns"
)

// StartDNSBackend runs CoreDNS on UDP and TCP at an address of host, or of the tests' own network
// namespace if that is nil. It answers WhoAnswers with its name, and asks no other server.
func StartDNSBackend(t testing.TB, name string, host *Host, address string, port int) *Process {
	t.Helper()
	corefile := WriteFile(t, "Corefile", fmt.Sprintf(`test.:%d {
	bind %s
	template IN TXT {
		answer "{{ .Name }} 0 IN TXT %s"
	}
}`, port, address, name))
	server := Start(t, Command{Name: "dns-" + name, Path: Tool(t, "coredns", ""), Args: []string{"-conf", corefile}, Host: host})
	server.Await(t, name+" to answer", func() error {
		_, err := host.WhoAnswersAt("udp", HostPort(address, port))
		return err
	})
	return server
}

// WhoAnswersAt is WhoAnswers from a new socket on the host, which may be nil. network is udp or tcp.
func (h *Host) WhoAnswersAt(network, hostPort string) (string, error) {
	conn, err := h.DialOver(network, hostPort)
	if err != nil {
		return "", err
	}
	defer func() { _ = conn.Close() }()
	return WhoAnswers(conn)
}

// DialOver opens a socket of any kind on the host, which may be nil.
func (h *Host) DialOver(network, hostPort string) (conn net.Conn, err error) {
	if h == nil {
		return net.DialTimeout(network, hostPort, dnsTimeout)
	}
	err = h.Do(func() (err error) {
		conn, err = net.DialTimeout(network, hostPort, dnsTimeout)
		return err
	})
	return conn, err
}

const dnsTimeout = 3 * time.Second

// WhoAnswers sends one DNS query, with no retry, and returns the name of the StartDNSBackend that answered.
func WhoAnswers(conn net.Conn) (string, error) {
	client := dns.Client{Timeout: dnsTimeout}
	answer, _, err := client.ExchangeWithConn(new(dns.Msg).SetQuestion("who.test.", dns.TypeTXT), &dns.Conn{Conn: conn})
	if err != nil {
		return "", err
	}
	if len(answer.Answer) != 1 {
		return "", fmt.Errorf("the answer is %v", answer)
	}
	return answer.Answer[0].(*dns.TXT).Txt[0], nil
}
