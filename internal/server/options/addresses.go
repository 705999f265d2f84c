package options

import (
	"cmp"
	"net"
	"os"
	"strconv"

	"k8s.io/klog/v2"
)

var ipv4Loopback = net.IPv4(127, 0, 0, 1)

// bindAddress defaults to loopback when standalone, so that such a server is private unless asked otherwise.
func (o *Options) bindAddress() net.IP {
	switch {
	case o.API.SecureServing.BindAddress != nil:
		return o.API.SecureServing.BindAddress
	case o.Standalone:
		return ipv4Loopback
	}
	return net.IPv4zero
}

// completeAddresses fills in the address flags that default to one another.
func (o *Options) completeAddresses() {
	if listener := o.API.SecureServing.Listener; listener != nil {
		o.API.SecureServing.BindPort = listener.Addr().(*net.TCPAddr).Port
	}
	o.PeerAdvertisePort = cmp.Or(o.PeerAdvertisePort, o.API.SecureServing.BindPort)
	o.EtcdPeerPort = cmp.Or(o.EtcdPeerPort, o.API.SecureServing.BindPort+1)
	o.API.SecureServing.BindAddress = o.bindAddress()
	// For a loopback bind address, k8s.io/apiserver would advertise another one, where nothing listens.
	if o.Generic.AdvertiseAddress == nil && !o.bindAddress().IsUnspecified() {
		o.Generic.AdvertiseAddress = o.bindAddress()
	}
	if err := o.Generic.DefaultAdvertiseAddress(o.API.SecureServing.SecureServingOptions); err != nil {
		klog.Background().Info("This machine has no default route, so the server advertises loopback; set --advertise-address to change that")
		o.Generic.AdvertiseAddress = ipv4Loopback
	}
	if o.PeerAdvertiseIP == nil {
		o.PeerAdvertiseIP = o.Generic.AdvertiseAddress
	}
}

// ServingHosts are the names under which clients may reach the server.
func (c *Config) ServingHosts() []string {
	hosts := []string{"localhost", "127.0.0.1", "::1", "peer-apiserver." + SystemNamespace + ".svc",
		c.Generic.AdvertiseAddress.String(), c.PeerAdvertiseIP.String()}
	if !c.bindAddress().IsUnspecified() {
		hosts = append(hosts, c.bindAddress().String())
	}
	hostname, _ := os.Hostname()
	for _, host := range append([]string{hostname, c.Generic.ExternalHost}, c.TLSSANs...) {
		if ValidateHost(host) == nil {
			hosts = append(hosts, host)
		}
	}
	return hosts
}

// PeerAddress is the host and port at which the other replicas reach this one.
func (c *Config) PeerAddress() string {
	return net.JoinHostPort(c.PeerAdvertiseIP.String(), strconv.Itoa(c.PeerAdvertisePort))
}

// ListenAddress is the host and port that the API listens on.
func (c *Config) ListenAddress() string {
	return net.JoinHostPort(c.bindAddress().String(), strconv.Itoa(c.API.SecureServing.BindPort))
}

// EtcdPeerListenAddress is the host and port on which the embedded etcd listens for other members.
func (c *Config) EtcdPeerListenAddress() string {
	return net.JoinHostPort(c.bindAddress().String(), strconv.Itoa(c.EtcdPeerPort))
}

// EtcdPeerURL is where the other members reach it.
func (c *Config) EtcdPeerURL() string {
	return "https://" + net.JoinHostPort(c.PeerAdvertiseIP.String(), strconv.Itoa(c.EtcdPeerPort))
}

// LocalURL is where a client on this machine reaches the server.
func (c *Config) LocalURL() string {
	host := c.bindAddress()
	if host.IsUnspecified() {
		host = c.Generic.AdvertiseAddress
	}
	return "https://" + net.JoinHostPort(host.String(), strconv.Itoa(c.API.SecureServing.BindPort))
}
