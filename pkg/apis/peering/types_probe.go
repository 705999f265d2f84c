package peering

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// Probe is a periodic check of a peer's own address.
type Probe struct {
	HTTPGet          *HTTPGetAction
	TCPSocket        *TCPSocketAction
	GRPC             *GRPCAction
	PeriodSeconds    int32
	TimeoutSeconds   int32
	FailureThreshold int32
	SuccessThreshold int32
}

// URIScheme says whether an HTTP check uses TLS.
type URIScheme string

// The schemes of an HTTP check.
const (
	URISchemeHTTP  URIScheme = "HTTP"
	URISchemeHTTPS URIScheme = "HTTPS"
)

// HTTPGetAction is a check by HTTP GET.
type HTTPGetAction struct {
	Port        *intstr.IntOrString
	Path        string
	Scheme      URIScheme
	HTTPHeaders []HTTPHeader
	CABundle    []byte
	ServerName  string
}

// HTTPHeader is a header sent with an HTTP check.
type HTTPHeader struct {
	Name  string
	Value string
}

// TCPSocketAction is a check by TCP connection.
type TCPSocketAction struct {
	Port    *intstr.IntOrString
	Send    string
	SendHex string
	Expect  string
}

// GRPCAction is a check by the gRPC health protocol.
type GRPCAction struct {
	Port    *intstr.IntOrString
	Service string
}

// ProbeResult is the verdict of a series of checks.
type ProbeResult string

// The verdicts of a probe.
const (
	ProbeSuccess     ProbeResult = "Success"
	ProbeFailure     ProbeResult = "Failure"
	ProbeUnreachable ProbeResult = "Unreachable"
)

// ProbeStatus is the current verdict of the server's checks.
type ProbeStatus struct {
	Result             ProbeResult
	Message            string
	PreviousResult     ProbeResult
	LastTransitionTime *metav1.MicroTime
}
