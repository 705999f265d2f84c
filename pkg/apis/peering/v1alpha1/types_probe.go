package v1alpha1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// Probe is a periodic check of a peer's own address. Its fields mean what they do
// in a container's probe. At most one of httpGet, tcpSocket and grpc may be set;
// with none, the check is a TCP connection. Where no port is given, a peer's
// probe uses the peer's first port, and a binding's healthCheck the target port.
type Probe struct {
	// httpGet passes on a status from 200 to 399. Redirects are not followed and
	// the body is never reported.
	// +optional
	HTTPGet *HTTPGetAction `json:"httpGet,omitempty" protobuf:"bytes,1,opt,name=httpGet"`

	// tcpSocket passes when a connection opens, and any expected text arrives.
	// +optional
	TCPSocket *TCPSocketAction `json:"tcpSocket,omitempty" protobuf:"bytes,2,opt,name=tcpSocket"`

	// grpc passes when the standard gRPC health service, without TLS, says SERVING.
	// +optional
	GRPC *GRPCAction `json:"grpc,omitempty" protobuf:"bytes,3,opt,name=grpc"`

	// periodSeconds is the time between checks, from 1 to 3600. Unset means 10.
	// +optional
	PeriodSeconds int32 `json:"periodSeconds,omitempty" protobuf:"varint,4,opt,name=periodSeconds"`

	// timeoutSeconds is how long one check may take, from 1 to 3600. Unset means 1.
	// +optional
	TimeoutSeconds int32 `json:"timeoutSeconds,omitempty" protobuf:"varint,5,opt,name=timeoutSeconds"`

	// failureThreshold is how many checks in a row must fail to take a passing peer
	// out, from 1 to 100. Unset means 3.
	// +optional
	FailureThreshold int32 `json:"failureThreshold,omitempty" protobuf:"varint,6,opt,name=failureThreshold"`

	// successThreshold is how many checks in a row must pass to bring a peer in,
	// from 1 to 100. Unset means 1. In a binding's healthCheck, a backend that has not
	// failed needs only one.
	// +optional
	SuccessThreshold int32 `json:"successThreshold,omitempty" protobuf:"varint,7,opt,name=successThreshold"`
}

// URIScheme says whether an HTTP check uses TLS.
// +enum
type URIScheme string

// The schemes of an HTTP check.
const (
	// URISchemeHTTP is plain text.
	URISchemeHTTP URIScheme = "HTTP"
	// URISchemeHTTPS is TLS, verified only if a caBundle is given.
	URISchemeHTTPS URIScheme = "HTTPS"
)

// HTTPGetAction is a check by HTTP GET.
type HTTPGetAction struct {
	// port is the name of one of the peer's ports, or a number.
	// +optional
	Port *intstr.IntOrString `json:"port,omitempty" protobuf:"bytes,1,opt,name=port"`

	// path is the path to request, with any query: at most 1024 printable ASCII
	// characters without spaces. Unset means /.
	// +optional
	Path string `json:"path,omitempty" protobuf:"bytes,2,opt,name=path"`

	// scheme says whether to use TLS. Unset means HTTP.
	// +optional
	Scheme URIScheme `json:"scheme,omitempty" protobuf:"bytes,3,opt,name=scheme,casttype=URIScheme"`

	// httpHeaders are added to the request. A Host header changes what is sent, never
	// where. At most 16.
	// +listType=atomic
	// +optional
	HTTPHeaders []HTTPHeader `json:"httpHeaders,omitempty" protobuf:"bytes,4,rep,name=httpHeaders"`

	// caBundle is the PEM certificates, at most 64 KiB, that the peer's serving
	// certificate must chain to. Unset skips verification. Only for HTTPS.
	// +optional
	CABundle []byte `json:"caBundle,omitempty" protobuf:"bytes,5,opt,name=caBundle"`

	// serverName is the name to ask for and to verify in the TLS handshake, in place
	// of the peer's address. At most 253 characters. Only for HTTPS.
	// +optional
	ServerName string `json:"serverName,omitempty" protobuf:"bytes,6,opt,name=serverName"`
}

// HTTPHeader is a header sent with an HTTP check.
type HTTPHeader struct {
	// name is the header's name, of at most 128 characters.
	// +required
	Name string `json:"name" protobuf:"bytes,1,opt,name=name"`

	// value is the header's value, of at most 1024 printable ASCII characters.
	// +optional
	Value string `json:"value,omitempty" protobuf:"bytes,2,opt,name=value"`
}

// TCPSocketAction is a check by TCP connection.
type TCPSocketAction struct {
	// port is the name of one of the peer's ports, or a number.
	// +optional
	Port *intstr.IntOrString `json:"port,omitempty" protobuf:"bytes,1,opt,name=port"`

	// send is text to send once the connection is open, of at most 1024 bytes. It is
	// sent as it is, so include any line ending. Only in a binding's healthCheck.
	// +optional
	Send string `json:"send,omitempty" protobuf:"bytes,2,opt,name=send"`

	// sendHex takes the place of send for a binary protocol: at most 1024 bytes, as
	// two hexadecimal digits each. Only in a binding's healthCheck.
	// +optional
	SendHex string `json:"sendHex,omitempty" protobuf:"bytes,3,opt,name=sendHex"`

	// expect is text that must appear in the first 4 KiB of the reply, of at most
	// 1024 bytes. It is not a pattern. Only in a binding's healthCheck.
	// +optional
	Expect string `json:"expect,omitempty" protobuf:"bytes,4,opt,name=expect"`
}

// GRPCAction is a check by the gRPC health protocol.
type GRPCAction struct {
	// port is the name of one of the peer's ports, or a number.
	// +optional
	Port *intstr.IntOrString `json:"port,omitempty" protobuf:"bytes,1,opt,name=port"`

	// service is the service to ask about, of at most 253 printable ASCII
	// characters. Unset asks about the whole server.
	// +optional
	Service string `json:"service,omitempty" protobuf:"bytes,2,opt,name=service"`
}

// ProbeResult is the verdict of a series of checks.
// +enum
type ProbeResult string

// The verdicts of a probe.
const (
	// ProbeSuccess means that the peer passed.
	ProbeSuccess ProbeResult = "Success"
	// ProbeFailure means that the peer answered with an error, or refused the connection.
	ProbeFailure ProbeResult = "Failure"
	// ProbeUnreachable means that no answer came in time.
	ProbeUnreachable ProbeResult = "Unreachable"
)

// ProbeStatus is the current verdict of the server's checks. It is written only
// when the verdict changes.
type ProbeStatus struct {
	// result is the verdict.
	// +required
	Result ProbeResult `json:"result" protobuf:"bytes,1,opt,name=result,casttype=ProbeResult"`

	// message says what went wrong, in at most 1024 characters.
	// +optional
	Message string `json:"message,omitempty" protobuf:"bytes,2,opt,name=message"`

	// previousResult is the verdict before this one, which the server fills in.
	// onLivenessLoss keeps an Unreachable peer only if this is Success.
	// +optional
	PreviousResult ProbeResult `json:"previousResult,omitempty" protobuf:"bytes,3,opt,name=previousResult,casttype=ProbeResult"`

	// lastTransitionTime is when result last changed, which the server fills in.
	// +optional
	LastTransitionTime *metav1.MicroTime `json:"lastTransitionTime,omitempty" protobuf:"bytes,4,opt,name=lastTransitionTime"`
}
