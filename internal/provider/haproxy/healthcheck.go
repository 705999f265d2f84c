package haproxy

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/util/cert"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/internal/probe"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	// maxRequestBytes leaves room in HAProxy's 16 KiB buffer for its own bookkeeping.
	maxRequestBytes    = 12 << 10
	maxHeaders         = 16
	maxHeaderNameBytes = 255

	// peerHost is the checked server's address and port, with brackets around IPv6.
	peerHost = `'%[bc_dst,regsub("(.*:.*)","[\1]")]:%[bc_dst_port]'`

	// These match the head of an answer, after any interim ones such as 103 Early Hints.
	statusPrefix   = "HTTP/[0-9][.][0-9] +"
	restOfHead     = "[^\n]*\n([^\r\n][^\n]*\n)*\r?\n"
	interimAnswers = "^[\r\n]*(" + statusPrefix + "1[0-9][0-9]" + restOfHead + ")*"
	finalAnswer    = interimAnswers + statusPrefix + "[2-9][0-9][0-9]" + restOfHead
	goodAnswer     = interimAnswers + statusPrefix + "[23]"
	// finalStatus cuts out the code, for "show stat".
	finalStatus = `res.payload(0,0),regsub("` + interimAnswers + statusPrefix + `",""),bytes(0,3)`
)

// politeCheck starts a check that ends with an orderly close. Without linger HAProxy resets the
// connection, so an HTTP server fails to write its body, and MariaDB counts an error against this host.
var politeCheck = []string{"option tcp-check", "tcp-check connect default linger"}

var expectGoodAnswer = []string{
	"tcp-check expect rstring " + escapePattern(finalAnswer),
	// min-recv makes a mismatch fail at once, rather than wait for more.
	"tcp-check expect min-recv 1 error-status L7STS status-code " + escapePattern(finalStatus) + " rstring " + escapePattern(goodAnswer),
}

// healthCheck is a probe in HAProxy's terms. The zero value checks nothing.
type healthCheck struct {
	// lines go into the proxy's section.
	lines []string
	// options go on each server, since one added at run time inherits none.
	options string
	// wanted names the answer that passes, for a message such as "no HTTP answer within 1s".
	wanted                             string
	timeoutSeconds                     int32
	failureThreshold, successThreshold int

	caFile string
	caPEM  []byte
}

func newHealthCheck(spec *v1alpha1.Probe, keepsConnections bool) (healthCheck, error) {
	if spec == nil {
		return healthCheck{}, nil
	}
	period := cmp.Or(spec.PeriodSeconds, probe.DefaultPeriodSeconds)
	timeout := cmp.Or(spec.TimeoutSeconds, probe.DefaultTimeoutSeconds)
	fall := cmp.Or(spec.FailureThreshold, probe.DefaultFailureThreshold)
	rise := cmp.Or(spec.SuccessThreshold, probe.DefaultSuccessThreshold)
	if min(period, timeout, fall, rise) < 1 || max(period, timeout, fall, rise) > maxSeconds {
		return healthCheck{}, provider.Unsupported("spec.healthCheck: HAProxy takes periods, timeouts and thresholds from 1 to %d", maxSeconds)
	}
	check := healthCheck{
		lines:            []string{fmt.Sprintf("timeout check %ds", timeout)},
		options:          fmt.Sprintf(" check inter %ds fall %d rise %d", period, fall, rise),
		wanted:           "answer",
		timeoutSeconds:   timeout,
		failureThreshold: int(fall),
		successThreshold: int(rise),
	}
	if !keepsConnections {
		check.options += " on-marked-down shutdown-sessions"
	}
	var err error
	switch {
	case spec.HTTPGet != nil:
		if err = check.addRequest(spec.HTTPGet); err == nil {
			err = check.addTLS(spec.HTTPGet)
		}
	case spec.GRPC != nil:
		err = check.addGRPC(spec.GRPC.Service)
	case spec.TCPSocket != nil:
		err = check.addExchange(spec.TCPSocket)
	}
	return check, err
}

func refuseHTTP(name, format string, args ...any) error {
	return provider.Unsupported("spec.healthCheck.httpGet.%s: %s", name, fmt.Sprintf(format, args...))
}

// addRequest spells the exchange out, since HAProxy's own HTTP check takes an interim answer for the final one.
func (c *healthCheck) addRequest(get *v1alpha1.HTTPGetAction) error {
	if !hostlb.Printable(get.Path) || strings.Contains(get.Path, " ") {
		return refuseHTTP("path", "must be printable ASCII without spaces")
	}
	if len(get.HTTPHeaders) > maxHeaders {
		return refuseHTTP("httpHeaders", "HAProxy takes at most %d", maxHeaders)
	}
	request := "GET /" + strings.TrimPrefix(get.Path, "/") + " HTTP/1.1\r\n"
	size, hasHost, hasConnection := len(get.Path), false, false
	for _, header := range get.HTTPHeaders {
		if !httpguts.ValidHeaderFieldName(header.Name) || len(header.Name) > maxHeaderNameBytes || !hostlb.Printable(header.Value) {
			return refuseHTTP("httpHeaders", "%q must be a header's name, and its value printable ASCII", header.Name)
		}
		if strings.TrimSpace(header.Value) == "" {
			return refuseHTTP("httpHeaders", "HAProxy does not send a header with no value, such as %s", header.Name)
		}
		switch strings.ToLower(header.Name) {
		case "content-length", "transfer-encoding":
			return refuseHTTP("httpHeaders", "HAProxy does not send %s in a check", header.Name)
		case "host":
			if hasHost {
				return refuseHTTP("httpHeaders", "HAProxy sends only one Host")
			}
			hasHost = true
		case "connection":
			hasConnection = true
		}
		request += header.Name + ": " + header.Value + "\r\n"
		size += len(header.Name) + len(header.Value)
	}
	if size > maxRequestBytes {
		return refuseHTTP("httpHeaders", "together with the path they have %d bytes, and HAProxy takes %d", size, maxRequestBytes)
	}
	if !hasConnection {
		request += "Connection: close\r\n"
	}
	// HAProxy reads this as a log format, in which % starts an expression.
	send := escapeWord(strings.ReplaceAll(request, "%", "%%"))
	if !hasHost {
		send += escapeWord("Host: ") + peerHost + escapeWord("\r\n")
	}
	c.wanted = "HTTP answer"
	c.lines = slices.Concat(c.lines, politeCheck, []string{"tcp-check send-lf " + send + escapeWord("\r\n")}, expectGoodAnswer)
	return nil
}

func (c *healthCheck) addTLS(get *v1alpha1.HTTPGetAction) error {
	switch get.Scheme {
	case "", v1alpha1.URISchemeHTTP:
		if len(get.CABundle) > 0 || get.ServerName != "" {
			return refuseHTTP("scheme", "caBundle and serverName need HTTPS")
		}
		return nil
	case v1alpha1.URISchemeHTTPS:
	default:
		return refuseHTTP("scheme", "%q is unknown", get.Scheme)
	}

	c.options += " check-ssl"
	// As in any TLS client, an address is not sent as the server's name.
	name := strings.ToLower(strings.TrimSuffix(get.ServerName, "."))
	if _, err := netip.ParseAddr(name); err == nil {
		name = ""
	}
	if name != "" {
		if len(validation.IsDNS1123Subdomain(name)) > 0 {
			return refuseHTTP("serverName", "must be a DNS name")
		}
		c.options += " check-sni " + name
	}
	if len(get.CABundle) == 0 {
		c.options += " verify none"
		return nil
	}
	if name == "" {
		return refuseHTTP("serverName", "HAProxy cannot verify a certificate's IP addresses, so with a caBundle this must be a DNS name in the certificate")
	}
	certificates, err := cert.ParseCertsPEM(bytes.TrimPrefix(get.CABundle, []byte("\ufeff")))
	if err != nil {
		return refuseHTTP("caBundle", "%v", err)
	}
	// Only what was parsed reaches OpenSSL.
	if c.caPEM, err = cert.EncodeCertificates(certificates...); err != nil {
		return refuseHTTP("caBundle", "%v", err)
	}
	c.caFile = fmt.Sprintf("%s/%x.pem", includeDir, sha256.Sum256(c.caPEM))
	c.options += " verify required ca-file " + c.caFile + " verifyhost " + name
	// A server added at run time can use only a file that is loaded already, and there may be no server yet.
	c.lines = append(c.lines, "default-server ca-file "+c.caFile)
	return nil
}
