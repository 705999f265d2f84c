package validation

import (
	"cmp"
	"encoding/hex"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/validate/content"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/client-go/util/cert"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

const (
	maxCABundleBytes = 64 << 10
	maxExchangeBytes = 1024 // of a TCP check's send, decoded sendHex or expect
)

// healthCheck checks a probe that a balancer runs.
func healthCheck(p *peering.Probe, path *field.Path) field.ErrorList {
	errs := probe(p, path)
	if p == nil || p.TCPSocket == nil {
		return errs
	}
	action, path := p.TCPSocket, path.Child("tcpSocket")
	if action.Send != "" && action.SendHex != "" {
		errs = append(errs, field.Forbidden(path.Child("sendHex"), "may not be set together with send"))
	}
	return slices.Concat(errs,
		utf8Text(action.Send, maxExchangeBytes, path.Child("send")),
		newTextRule(2*maxExchangeBytes, isHex)(action.SendHex, path.Child("sendHex")),
		utf8Text(action.Expect, maxExchangeBytes, path.Child("expect")),
	)
}

func isHex(value string) []string {
	if _, err := hex.DecodeString(value); err != nil {
		return []string{"must be two hexadecimal digits for each byte, such as 0d0a, with no spaces or 0x"}
	}
	return nil
}

// peerProbe checks a probe that the server runs. It allows no exchange: whoever can write a peer
// could otherwise speak any protocol to whatever the server can reach.
func peerProbe(p *peering.Probe, path *field.Path) field.ErrorList {
	errs := probe(p, path)
	if p == nil || p.TCPSocket == nil {
		return errs
	}
	forbid := func(name, value string) {
		if value != "" {
			errs = append(errs, field.Forbidden(path.Child("tcpSocket", name),
				"a peer's probe only opens the connection; check by an exchange in a binding's healthCheck"))
		}
	}
	forbid("send", p.TCPSocket.Send)
	forbid("sendHex", p.TCPSocket.SendHex)
	forbid("expect", p.TCPSocket.Expect)
	return errs
}

func probe(p *peering.Probe, path *field.Path) field.ErrorList {
	if p == nil {
		return nil
	}
	// In these four fields zero means the default, so it is checked as 1.
	errs := slices.Concat(
		between(cmp.Or(p.PeriodSeconds, 1), 1, 3600, path.Child("periodSeconds")),
		between(cmp.Or(p.TimeoutSeconds, 1), 1, 3600, path.Child("timeoutSeconds")),
		between(cmp.Or(p.FailureThreshold, 1), 1, 100, path.Child("failureThreshold")),
		between(cmp.Or(p.SuccessThreshold, 1), 1, 100, path.Child("successThreshold")),
		portReference(probePort(p, path)),
	)
	actions := 0
	if p.HTTPGet != nil {
		actions++
		errs = append(errs, httpGet(p.HTTPGet, path.Child("httpGet"))...)
	}
	if p.TCPSocket != nil {
		actions++
	}
	if p.GRPC != nil {
		actions++
		errs = append(errs, printable(maxNameLength)(p.GRPC.Service, path.Child("grpc", "service"))...)
	}
	if actions > 1 {
		errs = append(errs, field.Forbidden(path, "set at most one of httpGet, tcpSocket and grpc"))
	}
	return errs
}

// probePort returns the port that a probe names, if any, and the path of that field.
func probePort(p *peering.Probe, path *field.Path) (*intstr.IntOrString, *field.Path) {
	switch {
	case p == nil:
		return nil, path
	case p.HTTPGet != nil:
		return p.HTTPGet.Port, path.Child("httpGet", "port")
	case p.GRPC != nil:
		return p.GRPC.Port, path.Child("grpc", "port")
	case p.TCPSocket != nil:
		return p.TCPSocket.Port, path.Child("tcpSocket", "port")
	default:
		return nil, path.Child("tcpSocket", "port")
	}
}

// probeTarget refuses a probe that could never pass, because its port is missing from spec.ports or
// is not TCP.
func probeTarget(p *peering.Probe, ports []peering.PeerPort, probePath *field.Path) field.ErrorList {
	port, path := probePort(p, probePath)
	target := 0
	switch {
	case p == nil, len(portReference(port, path)) > 0:
		return nil
	case port == nil && len(ports) == 0:
		return field.ErrorList{field.Required(path, "the peer has no spec.ports to take it from")}
	case port == nil:
	case port.Type == intstr.Int || isQuotedNumber(port):
		return nil
	default:
		target = slices.IndexFunc(ports, func(candidate peering.PeerPort) bool { return candidate.Name == port.StrVal })
		if target < 0 {
			return field.ErrorList{field.Invalid(path, port.StrVal, "must be a number, or the name of one of spec.ports")}
		}
	}
	if cmp.Or(ports[target].Protocol, peering.ProtocolTCP) != peering.ProtocolTCP {
		return field.ErrorList{field.Invalid(path, field.OmitValueType{}, fmt.Sprintf("must be a TCP port, which spec.ports[%d] is not", target))}
	}
	return nil
}

func httpGet(action *peering.HTTPGetAction, path *field.Path) field.ErrorList {
	errs := slices.Concat(
		newTextRule(1024, isRequestPath)(action.Path, path.Child("path")),
		optionalOneOf(action.Scheme, path.Child("scheme"), peering.URISchemeHTTP, peering.URISchemeHTTPS),
		each(action.HTTPHeaders, 16, path.Child("httpHeaders"), httpHeader),
		caBundle(action.CABundle, path.Child("caBundle")),
		newTextRule(maxNameLength, isServerName)(action.ServerName, path.Child("serverName")),
	)
	if action.Scheme != peering.URISchemeHTTPS {
		if len(action.CABundle) > 0 {
			errs = append(errs, field.Forbidden(path.Child("caBundle"), "needs scheme HTTPS"))
		}
		if action.ServerName != "" {
			errs = append(errs, field.Forbidden(path.Child("serverName"), "needs scheme HTTPS"))
		}
	}
	return errs
}

func isRequestPath(value string) []string {
	if len(isPrintable(value)) > 0 || strings.ContainsAny(value, " #") {
		return []string{"must hold only printable ASCII characters; write a space as %20 and # as %23"}
	}
	if _, err := url.ParseRequestURI(value); err != nil || value[0] != '/' {
		return []string{"must start with /, and have two hexadecimal digits after each %"}
	}
	return nil
}

func isServerName(value string) []string {
	if _, err := parseIP(value, nil); err == nil {
		return nil
	}
	return content.IsDNS1123Subdomain(strings.Map(lowerASCII, value))
}

func lowerASCII(r rune) rune {
	if 'A' <= r && r <= 'Z' {
		return r + 'a' - 'A'
	}
	return r
}

func httpHeader(header peering.HTTPHeader, path *field.Path) field.ErrorList {
	return slices.Concat(
		required(newTextRule(128, validation.IsHTTPHeaderName), header.Name, path.Child("name")),
		printable(1024)(header.Value, path.Child("value")),
	)
}

func caBundle(bundle []byte, path *field.Path) field.ErrorList {
	if len(bundle) == 0 {
		return nil
	}
	if len(bundle) > maxCABundleBytes {
		return field.ErrorList{field.TooLong(path, "", maxCABundleBytes)}
	}
	if _, err := cert.ParseCertsPEM(bundle); err != nil {
		return field.ErrorList{field.Invalid(path, field.OmitValueType{}, "must hold PEM certificates: "+err.Error())}
	}
	return nil
}
