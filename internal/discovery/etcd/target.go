package etcd

import (
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"strconv"
	"strings"

	"github.com/peer-apiserver/peer-apiserver/internal/discovery"
)

// target is an address at which an etcd member listens.
type target struct {
	// host is the name or IP that its certificate must have.
	host   string
	port   uint16
	secure bool
	// address, if valid, is dialled in place of host.
	address netip.Addr
}

func parseURL(text string) (target, error) {
	u, err := url.Parse(text)
	if err != nil || (u.Scheme != "http" && u.Scheme != "https") || u.Hostname() == "" {
		return target{}, fmt.Errorf("%q is not a URL such as https://etcd-1.example:2379", text)
	}
	if u.User != nil {
		return target{}, fmt.Errorf("%q has a user name; only client certificates are supported", u.Redacted())
	}
	port, err := strconv.ParseUint(u.Port(), 10, 16)
	if err != nil || port == 0 {
		return target{}, fmt.Errorf("%q needs a port from 1 to 65535", text)
	}
	return target{host: u.Hostname(), port: uint16(port), secure: u.Scheme == "https"}, nil
}

// parseSeed parses an entry of --discover-etcd-servers. Like etcdctl, it also accepts HOST:PORT.
func parseSeed(text string, secure bool) (target, error) {
	text = strings.TrimSpace(text)
	switch {
	case strings.Contains(text, "://"):
	case secure:
		text = "https://" + text
	default:
		text = "http://" + text
	}
	return parseURL(text)
}

func (t target) String() string {
	u := url.URL{Scheme: "http", Host: net.JoinHostPort(t.host, strconv.Itoa(int(t.port)))}
	if t.secure {
		u.Scheme = "https"
	}
	return u.String()
}

// targetOf returns where a member listens for clients. Users can edit the annotation, so it gives
// only the scheme and the name to verify. The address and port come from the spec, which they
// cannot edit.
func targetOf(member discovery.Member) (target, bool) {
	endpoint, ok := member.Endpoint(portClient)
	t, err := parseURL(member.Annotations[annotationClientURL])
	t.address, t.port = endpoint.Addr(), endpoint.Port()
	return t, ok && err == nil
}
