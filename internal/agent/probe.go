//go:build linux

package agent

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/probe"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

type probeOptions struct {
	target, command                       string
	period, timeout                       time.Duration
	failureThreshold, successThreshold    int32
	caFile, serverName, certFile, keyFile string
}

func (o *probeOptions) addFlags(f *pflag.FlagSet) {
	f.StringVar(&o.target, "probe", "auto", "How to check the service, as `KIND[:PORT][/PATH]`: tcp, connect (tcp without the test for a frozen process), "+
		"auto (tcp that is safe for MariaDB and MySQL), http, https, grpc (PATH is the service), exec or none. PORT is a name or number, by default the first port.")
	f.StringVar(&o.command, "probe-command", "", "The check of --probe=exec: a line for /bin/sh, which passes by exiting with 0. The start of its output is the reason for NotReady.")
	// With these defaults, a service that freezes just after a check is reported not ready in
	// period + 2 * timeout, which is 2.5s.
	f.DurationVar(&o.period, "probe-period", 500*time.Millisecond, "The time between checks, from 100ms to 1h.")
	f.DurationVar(&o.timeout, "probe-timeout", time.Second, "How long one check may take: whole seconds, from 1s to 1h.")
	f.Int32Var(&o.failureThreshold, "probe-failure-threshold", 2, "How many checks in a row must fail to mark the peer not ready, from 1 to 100.")
	f.Int32Var(&o.successThreshold, "probe-success-threshold", 1, "How many checks in a row must pass to mark the peer ready, from 1 to 100.")
	f.StringVar(&o.caFile, "probe-ca-file", "", "The CAs that an https check verifies the service against. Unset skips verification.")
	f.StringVar(&o.serverName, "probe-server-name", "", "The name that an https check asks for and verifies, in place of the address.")
	f.StringVar(&o.certFile, "probe-cert-file", "", "The client certificate of an https check.")
	f.StringVar(&o.keyFile, "probe-key-file", "", "The key of --probe-cert-file.")
}

// probeConfig is the probe that the flags describe. It becomes a Prober once the peer's address is
// known.
type probeConfig struct {
	spec    v1alpha1.Probe
	period  time.Duration
	kind    string
	command execProbe
	// These are nil unless the flags name files.
	rootCAs           func() *x509.CertPool
	clientCertificate func() *tls.Certificate
}

func (o *probeOptions) config() (*probeConfig, error) {
	var errs []error
	c, err := parseProbe(o.target)
	if err != nil {
		errs = append(errs, fmt.Errorf("--probe %q: %w", o.target, err))
	}
	https := c != nil && c.spec.HTTPGet != nil && c.spec.HTTPGet.Scheme == v1alpha1.URISchemeHTTPS
	if err == nil && !https && o.caFile+o.serverName+o.certFile+o.keyFile != "" {
		errs = append(errs, errors.New("--probe-ca-file, --probe-server-name, --probe-cert-file and --probe-key-file need --probe=https"))
	}
	if isExec := c != nil && c.kind == "exec"; err == nil && isExec != (strings.TrimSpace(o.command) != "") {
		errs = append(errs, errors.New("--probe=exec and --probe-command need each other"))
	}
	if https {
		errs = append(errs, o.addTLS(c))
	}
	if o.period < 100*time.Millisecond || o.period > time.Hour {
		errs = append(errs, errors.New("--probe-period must be from 100ms to 1h"))
	}
	if o.timeout < time.Second || o.timeout > time.Hour || o.timeout%time.Second != 0 {
		errs = append(errs, errors.New("--probe-timeout must be whole seconds, from 1s to 1h"))
	}
	if min(o.failureThreshold, o.successThreshold) < 1 || max(o.failureThreshold, o.successThreshold) > 100 {
		errs = append(errs, errors.New("--probe-failure-threshold and --probe-success-threshold must be from 1 to 100"))
	}
	if err := errors.Join(errs...); err != nil || c == nil {
		return nil, err
	}
	c.period, c.command = o.period, execProbe(o.command)
	c.spec.TimeoutSeconds = int32(o.timeout / time.Second)
	c.spec.FailureThreshold, c.spec.SuccessThreshold = o.failureThreshold, o.successThreshold
	return c, nil
}

func (o *probeOptions) addTLS(c *probeConfig) (err error) {
	c.spec.HTTPGet.ServerName = o.serverName
	if c.rootCAs, err = pki.FollowCAs(o.caFile); err != nil {
		return fmt.Errorf("--probe-ca-file: %w", err)
	}
	if c.clientCertificate, err = pki.FollowKeyPair(o.certFile, o.keyFile); err != nil {
		return fmt.Errorf("--probe-cert-file and --probe-key-file: %w", err)
	}
	return nil
}

// parseProbe reads KIND[:PORT][/PATH], and returns nil for "none".
func parseProbe(text string) (*probeConfig, error) {
	if text == "none" {
		return nil, nil
	}
	head, path, hasPath := strings.Cut(text, "/")
	kind, portText, hasPort := strings.Cut(head, ":")
	var port *intstr.IntOrString
	if hasPort {
		if portText == "" {
			return nil, errors.New("want KIND[:PORT][/PATH], such as http:8080/healthz; the host is always the peer's own address")
		}
		port = ptr.To(intstr.Parse(portText))
	}
	if strings.ContainsFunc(path, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return nil, errors.New("the path must be printable ASCII without spaces")
	}
	switch kind = strings.ToLower(kind); kind {
	case "auto", "tcp", "connect":
		if hasPath {
			return nil, fmt.Errorf("the kind %s takes no path", kind)
		}
		return &probeConfig{spec: v1alpha1.Probe{TCPSocket: &v1alpha1.TCPSocketAction{Port: port}}, kind: kind}, nil
	case "exec":
		if hasPort || hasPath {
			return nil, errors.New("the kind exec takes no port or path; give the command with --probe-command")
		}
		return &probeConfig{kind: kind}, nil
	case "http", "https":
		action := &v1alpha1.HTTPGetAction{Port: port, Path: "/" + path, Scheme: v1alpha1.URIScheme(strings.ToUpper(kind))}
		return &probeConfig{spec: v1alpha1.Probe{HTTPGet: action}, kind: kind}, nil
	case "grpc":
		return &probeConfig{spec: v1alpha1.Probe{GRPC: &v1alpha1.GRPCAction{Port: port, Service: path}}, kind: kind}, nil
	}
	return nil, errors.New("want none, exec, or KIND[:PORT][/PATH] where KIND is auto, tcp, connect, http, https or grpc")
}

func (c *probeConfig) prober(address netip.Addr, ports []v1alpha1.PeerPort) (*probe.Prober, error) {
	target := probe.Target{Address: address, Ports: ports, Period: c.period, RootCAs: c.rootCAs, ClientCertificate: c.clientCertificate}
	switch c.kind {
	case "exec":
		return probe.NewFunc(&c.spec, c.period, "--probe-command", c.command.check), nil
	case "auto":
		auto := &autoProbe{}
		target.Dial, target.Exchange = auto.dial, auto.exchange
	case "tcp":
		target.Exchange = (&freezeDetector{}).exchange
	}
	return probe.New(&c.spec, target)
}
