package server

import (
	"context"
	"net"
	"net/netip"
	"net/url"
	"os"
	"strconv"

	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/cidr"
)

var ipv4Loopback = net.IPv4(127, 0, 0, 1)

// bindAddress depends on the mode: a standalone server is private until asked otherwise.
func (o *Options) bindAddress() net.IP {
	switch {
	case o.API.SecureServing.BindAddress != nil:
		return o.API.SecureServing.BindAddress
	case o.Standalone:
		return ipv4Loopback
	}
	return net.IPv4zero
}

// completeAddresses fills in the addresses that fall back on one another.
func (o *Options) completeAddresses(ctx context.Context) {
	o.API.SecureServing.BindAddress = o.bindAddress()
	// The library would pass over loopback for an address at which the server does not listen.
	if o.Generic.AdvertiseAddress == nil && !o.bindAddress().IsUnspecified() {
		o.Generic.AdvertiseAddress = o.bindAddress()
	}
	if err := o.Generic.DefaultAdvertiseAddress(o.API.SecureServing.SecureServingOptions); err != nil {
		klog.FromContext(ctx).Info("This machine has no default route, so the server advertises loopback; set --advertise-address to change that")
		o.Generic.AdvertiseAddress = ipv4Loopback
	}
	if o.PeerAdvertiseIP == nil {
		o.PeerAdvertiseIP = o.Generic.AdvertiseAddress
	}
}

// allowedPeerCIDRs returns the allow-list of peer addresses; nil means all but loopback.
func (o *Options) allowedPeerCIDRs() ([]netip.Prefix, error) {
	if len(o.AllowedPeerCIDRs) == 0 && o.Standalone && o.bindAddress().IsLoopback() {
		return cidr.Any(), nil
	}
	return parsePrefixes(o.AllowedPeerCIDRs)
}

// servingHosts are the names under which clients may reach the server.
func (o *Options) servingHosts() []string {
	hosts := []string{"localhost", "127.0.0.1", "::1", "peer-apiserver." + systemNamespace + ".svc",
		o.Generic.AdvertiseAddress.String(), o.PeerAdvertiseIP.String()}
	if !o.bindAddress().IsUnspecified() {
		hosts = append(hosts, o.bindAddress().String())
	}
	hostname, _ := os.Hostname()
	for _, host := range append([]string{hostname, o.Generic.ExternalHost}, o.TLSSANs...) {
		if ValidateHost(host) == nil {
			hosts = append(hosts, host)
		}
	}
	return hosts
}

// localURL is where a client on this machine finds the server, once it listens.
func (o *Options) localURL() string {
	host := o.bindAddress()
	if host.IsUnspecified() {
		host = o.Generic.AdvertiseAddress
	}
	port := strconv.Itoa(o.API.SecureServing.BindPort)
	return (&url.URL{Scheme: "https", Host: net.JoinHostPort(host.String(), port)}).String()
}
