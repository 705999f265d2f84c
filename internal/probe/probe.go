// Package probe checks a server by TCP, HTTP, HTTPS or gRPC.
//
// Every check runs over one connection to the target's own address, which this
// package opens itself, so neither a redirect nor a proxy setting can send it
// elsewhere. Messages never quote what the target sent: whoever may write a probe
// must not be able to read through it.
package probe

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// The kubelet's defaults.
const (
	DefaultPeriodSeconds    = 10
	DefaultTimeoutSeconds   = 1
	DefaultFailureThreshold = 3
	DefaultSuccessThreshold = 1
)

// Target is the server to check.
type Target struct {
	Address netip.Addr

	// Ports resolves a port that the probe gives by name.
	Ports []v1alpha1.PeerPort

	// DefaultPort is used if the probe gives none. Zero means the first TCP port of Ports.
	DefaultPort uint16

	// ClientCertificate, if set, is called whenever an HTTPS server asks for a certificate.
	ClientCertificate func() *tls.Certificate

	// RootCAs, if set, is called for each HTTPS check, and takes the place of the probe's caBundle.
	RootCAs func() *x509.CertPool

	// Preamble is sent first on each connection, as a PROXY protocol header must be.
	Preamble []byte

	// AllowSendExpect admits tcpSocket.send, sendHex and expect. Only a balancer sets it: whoever may
	// write a peer must not be able to have the server send bytes of their choice, or match a reply.
	AllowSendExpect bool

	// Period, if set, replaces the probe's, which cannot be less than a second.
	Period time.Duration

	// Dial, if set, opens each connection, which must be to the given address.
	Dial func(context.Context, netip.AddrPort) (*net.TCPConn, error)

	// Exchange, if set, extends a TCP check: it runs on each connection, which is
	// closed at the timeout. Its errors are reported as they are.
	Exchange func(context.Context, *net.TCPConn) error
}

// Prober checks one target. It keeps no connection between checks, and is safe for concurrent use.
type Prober struct {
	address  netip.AddrPort
	dial     func(context.Context, netip.AddrPort) (*net.TCPConn, error)
	preamble []byte
	// exchange speaks the probe's protocol. Its errors are fit to report.
	exchange func(context.Context, *net.TCPConn) error
	// custom, if set, takes the place of all the above.
	custom func(context.Context) error
	// subject begins each message.
	subject string

	period, timeout                    time.Duration
	failureThreshold, successThreshold int32
}

// New returns a Prober, or an error that tells the user why the probe cannot run
// against this target. A nil probe is a TCP check with the defaults.
func New(spec *v1alpha1.Probe, target Target) (*Prober, error) {
	if spec == nil {
		spec = &v1alpha1.Probe{}
	}
	if !target.Address.IsValid() {
		return nil, errors.New("there is no address to probe")
	}
	port, err := target.resolve(Port(spec))
	if err != nil {
		return nil, err
	}
	address := netip.AddrPortFrom(target.Address, port)
	p := NewFunc(spec, target.Period, address.String(), nil)
	p.address, p.dial, p.preamble, p.exchange = address, target.Dial, target.Preamble, target.Exchange
	if p.dial == nil {
		p.dial = dial
	}
	switch {
	case spec.HTTPGet != nil:
		check, err := newHTTPCheck(spec.HTTPGet, p.address, target)
		if err != nil {
			return nil, err
		}
		p.exchange = check.exchange
	case spec.GRPC != nil:
		p.exchange = grpcCheck{address: p.address, service: spec.GRPC.Service}.exchange
	case hasExchange(spec.TCPSocket):
		check, err := newTCPCheck(spec.TCPSocket, target)
		if err != nil {
			return nil, err
		}
		p.exchange = check.exchange
	}
	return p, nil
}

// NewFunc returns a Prober that calls check, with the probe's timeout and thresholds. A period
// above zero replaces the probe's. The errors of check are reported as they are, after subject.
func NewFunc(spec *v1alpha1.Probe, period time.Duration, subject string, check func(context.Context) error) *Prober {
	return &Prober{
		custom:           check,
		subject:          subject,
		period:           cmp.Or(period, time.Duration(orDefault(spec.PeriodSeconds, DefaultPeriodSeconds))*time.Second),
		timeout:          time.Duration(orDefault(spec.TimeoutSeconds, DefaultTimeoutSeconds)) * time.Second,
		failureThreshold: orDefault(spec.FailureThreshold, DefaultFailureThreshold),
		successThreshold: orDefault(spec.SuccessThreshold, DefaultSuccessThreshold),
	}
}

func orDefault(value, fallback int32) int32 { return cmp.Or(max(value, 0), fallback) }

// Port returns the port that a probe gives, or nil.
func Port(spec *v1alpha1.Probe) *intstr.IntOrString {
	switch {
	case spec.HTTPGet != nil:
		return spec.HTTPGet.Port
	case spec.GRPC != nil:
		return spec.GRPC.Port
	case spec.TCPSocket != nil:
		return spec.TCPSocket.Port
	}
	return nil
}

func (t *Target) resolve(port *intstr.IntOrString) (uint16, error) {
	if port == nil && t.DefaultPort != 0 {
		return t.DefaultPort, nil
	}
	if port != nil {
		if number, err := strconv.Atoi(port.String()); err == nil {
			return portNumber(number)
		}
	}
	for _, candidate := range t.Ports {
		if cmp.Or(candidate.Protocol, v1alpha1.ProtocolTCP) == v1alpha1.ProtocolTCP && (port == nil || candidate.Name == port.StrVal) {
			return portNumber(int(candidate.Port))
		}
	}
	if port == nil {
		return 0, errors.New("there is no TCP port to probe")
	}
	return 0, fmt.Errorf("there is no TCP port named %q to probe", port.StrVal)
}

func portNumber(number int) (uint16, error) {
	if number < 1 || number > 65535 {
		return 0, fmt.Errorf("the port to probe, %d, is not from 1 to 65535", number)
	}
	return uint16(number), nil
}

// Check makes one check, within the probe's timeout. If ctx ends first, the result means nothing.
func (p *Prober) Check(ctx context.Context) v1alpha1.ProbeStatus {
	deadline := time.Now().Add(p.timeout)
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()

	result, err := p.attempt(ctx)
	if err == nil {
		return v1alpha1.ProbeStatus{Result: result}
	}
	// The clock, not ctx: a library may notice the deadline before ctx does.
	if !time.Now().Before(deadline) && !errors.Is(err, errWrongReply) {
		result, err = v1alpha1.ProbeUnreachable, fmt.Errorf("no answer within %s", p.timeout)
	}
	return v1alpha1.ProbeStatus{Result: result, Message: fmt.Sprintf("%s: %v", p.subject, err)}
}

func dial(ctx context.Context, address netip.AddrPort) (*net.TCPConn, error) {
	dialer := net.Dialer{KeepAlive: -1}
	// DialTCP would bind first, which takes a local port from all targets and not just this one.
	conn, err := dialer.DialContext(ctx, "tcp", address.String())
	if err != nil {
		return nil, err
	}
	return conn.(*net.TCPConn), nil
}

func (p *Prober) attempt(ctx context.Context) (v1alpha1.ProbeResult, error) {
	if p.custom != nil {
		if err := p.custom(ctx); err != nil {
			return v1alpha1.ProbeFailure, err
		}
		return v1alpha1.ProbeSuccess, nil
	}
	conn, err := p.dial(ctx, p.address)
	if errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, syscall.ECONNRESET) {
		return v1alpha1.ProbeFailure, describe(err, "cannot connect")
	}
	if err != nil {
		// No route, or no descriptor here: the target has not said no.
		return v1alpha1.ProbeUnreachable, describe(err, "cannot connect")
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()

	if len(p.preamble) > 0 {
		if _, err := conn.Write(p.preamble); err != nil {
			return v1alpha1.ProbeFailure, describe(err, "cannot send")
		}
	}
	if p.exchange != nil {
		if err := p.exchange(ctx, conn); err != nil {
			return v1alpha1.ProbeFailure, err
		}
	}
	return v1alpha1.ProbeSuccess, nil
}
