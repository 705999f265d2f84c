package peerproxy

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httputil"
	"strconv"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	auditinternal "k8s.io/apiserver/pkg/apis/audit"
	"k8s.io/apiserver/pkg/audit"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/klog/v2"
)

// maxBufferedBody is the largest request body that is buffered, so that it can be sent to a second
// replica. Larger ones are streamed.
const maxBufferedBody = 1 << 20

// errOutcomeUnknown marks a failure after which a write may or may not have taken effect.
var errOutcomeUnknown = errors.New("the request may or may not have taken effect")

// Forward answers a request with the response of the replica at address, a host and port, which
// gets it as the same user. It is for what only one replica can answer, such as a leader. If that
// replica does not answer, the error calls it name.
//
// Call it inside the handler that WrapHandler wraps. It also forwards a request that came from
// another replica, so the caller must prevent loops.
func (p *Proxy) Forward(w http.ResponseWriter, req *http.Request, name, address string) {
	p.forward(w, req, req.URL.Path, []*replica{{name: name, address: address}})
}

// forward proxies a request to one of the replicas. what names the requested resource or path in
// errors.
func (p *Proxy) forward(w http.ResponseWriter, req *http.Request, what string, replicas []*replica) {
	ctx, cancel := context.WithCancel(req.Context())
	defer cancel()
	// End a watch when this server shuts down, which it cannot do while one is open. Other requests
	// do not have this signal.
	if shutdown := request.ServerShutdownSignalFrom(ctx); shutdown != nil {
		stop := context.AfterFunc(wait.ContextForChannel(shutdown.ShuttingDown()), cancel)
		defer stop()
	}
	proxy := httputil.ReverseProxy{
		Rewrite:   rewrite,
		Transport: failoverTransport{p, replicas},
		ErrorLog:  klog.NewStandardLogger("INFO"),
		ModifyResponse: func(response *http.Response) error {
			p.metrics.requests.WithLabelValues(strconv.Itoa(response.StatusCode)).Inc()
			// Both replicas' handler chains set headers such as Audit-Id. Keep only the other
			// replica's values.
			for name := range response.Header {
				w.Header().Del(name)
			}
			if info, _ := request.RequestInfoFrom(ctx); info.Verb == "watch" && response.StatusCode == http.StatusOK {
				response.Body = watchBody{response.Body}
			}
			return nil
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			if errors.Is(err, errOutcomeUnknown) {
				// Do not set Retry-After, which would make client-go send the write again.
				writeError(w, req, &apierrors.StatusError{ErrStatus: metav1.Status{
					Status: metav1.StatusFailure, Code: http.StatusBadGateway, Message: err.Error(),
				}})
				return
			}
			p.unavailable(w, req, reasonNoReplica, fmt.Errorf("only other replicas serve %s: %w", what, err))
		},
	}
	proxy.ServeHTTP(w, req.WithContext(ctx))
}

func rewrite(r *httputil.ProxyRequest) {
	header := r.Out.Header
	for name := range header {
		// Credentials and impersonation are already reflected in the user that is sent below. An
		// idempotency key would let net/http retry a write by itself.
		if name == "Authorization" || strings.HasPrefix(name, "Impersonate-") || strings.HasSuffix(name, "Idempotency-Key") {
			delete(header, name)
		}
	}
	info, _ := request.UserFrom(r.In.Context())
	header.Set(userHeader, encodeUser(info))
	if id, ok := audit.AuditIDFrom(r.In.Context()); ok {
		header.Set(auditinternal.HeaderAuditID, string(id))
	}
	header["X-Forwarded-For"] = r.In.Header["X-Forwarded-For"]
	r.SetXForwarded()
}

// watchBody ends a broken watch like one that timed out, so that the client
// resumes from its last resource version.
type watchBody struct{ io.ReadCloser }

func (b watchBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err != nil {
		err = io.EOF
	}
	return n, err
}

// failoverTransport sends a request to each replica in turn until one answers. It stops early if a
// write may have arrived, or a streamed body may have been read.
type failoverTransport struct {
	*Proxy
	replicas []*replica
}

func (f failoverTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	if len(f.replicas) == 0 {
		return nil, errors.New("none of them is ready")
	}
	getBody, err := bufferBody(req)
	if err != nil {
		return nil, fmt.Errorf("reading the request: %w", err)
	}
	streamed := req.Body != nil && getBody == nil
	write := req.Method != http.MethodGet && req.Method != http.MethodHead || req.Header.Get("Upgrade") != ""

	for _, replica := range f.replicas {
		response, reason, cause := f.send(req, getBody, replica)
		if cause == nil {
			return response, nil
		}
		err = fmt.Errorf("%s: %w", replica.name, cause)
		if req.Context().Err() == nil {
			replica.markFailed()
			f.metrics.errors.WithLabelValues(reason).Inc()
			klog.FromContext(req.Context()).V(2).Info("Another replica did not answer", "replica", replica.name, "err", cause)
		}
		if write && reason == reasonInterrupted {
			return nil, fmt.Errorf("%w: %w", errOutcomeUnknown, err)
		}
		if streamed && reason != reasonDial || req.Context().Err() != nil {
			break
		}
	}
	return nil, err
}

func (f failoverTransport) send(req *http.Request, getBody func() (io.ReadCloser, error), to *replica) (_ *http.Response, reason string, _ error) {
	out := req.Clone(req.Context())
	out.URL.Scheme, out.URL.Host, out.GetBody = "https", to.address, getBody
	if getBody != nil {
		out.Body, _ = getBody()
	} else if req.Body != nil {
		out.Body = io.NopCloser(req.Body) // Otherwise a failed dial would close it for the next replica too.
	}
	credentials := f.trust.current.Load()
	transport := credentials.transport
	if req.Header.Get("Upgrade") != "" {
		transport = credentials.upgrades
	}
	response, err := transport.RoundTrip(out)
	if _, unsent := errors.AsType[dialError](err); unsent {
		return nil, reasonDial, err
	}
	if err != nil {
		return nil, reasonInterrupted, err
	}
	switch response.StatusCode {
	case http.StatusMisdirectedRequest:
		err = errors.New("it no longer serves the resource")
	case http.StatusUnauthorized:
		// Do not pass the 401 on, or the client would take it to be about its own credentials.
		err = errors.New("it does not accept this replica's certificate")
	default:
		return response, "", nil
	}
	_ = response.Body.Close()
	return nil, reasonRefused, err
}

// bufferBody reads the body, and returns a function for http.Request.GetBody. It returns nil if
// there is no body, or one that must be streamed.
func bufferBody(req *http.Request) (func() (io.ReadCloser, error), error) {
	if req.Body == nil || req.ContentLength <= 0 || req.ContentLength > maxBufferedBody {
		return nil, nil
	}
	data, err := io.ReadAll(req.Body)
	return func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(data)), nil }, err
}
