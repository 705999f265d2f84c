//go:build e2e

package framework

import (
	"fmt"
	"net"
	"net/http"
	"testing"
)

// affinityClients is enough for a consistent hash to give some to each of a few backends.
const affinityClients = 48

// BackendsByClient connects to a balancer once from each of the same few dozen
// 127.0.0.x addresses, and returns the backend that answered each.
func BackendsByClient(t testing.TB, address string) map[string]string {
	t.Helper()
	requireIsolation(t)
	backends := map[string]string{}
	for i := range affinityClients {
		client := fmt.Sprintf("127.0.0.%d", 100+i)
		var err error
		backends[client], err = GetFrom(client, "http://"+address)
		Must(t, err)
	}
	return backends
}

// GetFrom is Get on a new connection from a client IP, such as 127.0.0.9.
func GetFrom(client, url string) (string, error) {
	transport := &http.Transport{DisableKeepAlives: true, DialContext: dialerFrom(client).DialContext}
	return Get(&http.Client{Timeout: requestTimeout, Transport: transport}, url)
}

func dialerFrom(client string) *net.Dialer {
	dialer := &net.Dialer{Timeout: Timeout}
	if client != "" {
		dialer.LocalAddr = &net.TCPAddr{IP: net.ParseIP(client)}
	}
	return dialer
}
