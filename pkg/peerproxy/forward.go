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
	auditinternal "k8s.io/apiserver/pkg/apis/audit"
	"k8s.io/apiserver/pkg/audit"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/klog/v2"
)

// maxKeptBody is the largest body that is kept for a second attempt. Others are streamed.
const maxKeptBody = 1 << 20

// errInDoubt marks a failure after which a write may or may not have taken effect.
var errInDoubt = errors.New("the request may or may not have taken effect")

// forward has one of the replicas answer a request for what.
func (p *Proxy) forward(w http.ResponseWriter, req *http.Request, what string, replicas []*replica) {
	ctx, cancel := context.WithCancel(req.Context())
	defer cancel()
	// Only watches have this signal. A server cannot stop while one is open.
	shutdown := request.ServerShutdownSignalFrom(ctx)
	if shutdown != nil {
		go func() {
			select {
			case <-shutdown.ShuttingDown():
				cancel()
			case <-ctx.Done():
			}
		}()
	}
	proxy := httputil.ReverseProxy{
		Rewrite:   rewrite,
		Transport: attempts{p, replicas},
		ErrorLog:  klog.NewStandardLogger("INFO"),
		ModifyResponse: func(response *http.Response) error {
			p.metrics.requests.WithLabelValues(strconv.Itoa(response.StatusCode)).Inc()
			// Both replicas' chains set Audit-Id and the like.
			for name := range response.Header {
				w.Header().Del(name)
			}
			if info, _ := request.RequestInfoFrom(ctx); info.Verb == "watch" && response.StatusCode == http.StatusOK {
				response.Body = watchBody{response.Body}
			}
			return nil
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			if errors.Is(err, errInDoubt) {
				// No Retry-After, at which client-go would send the write again.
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
		// These have had their effect on the user. With an idempotency key, net/http repeats writes.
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

// attempts offers a request to each replica in turn, for as long as that is safe.
type attempts struct {
	*Proxy
	replicas []*replica
}

func (a attempts) RoundTrip(req *http.Request) (*http.Response, error) {
	if len(a.replicas) == 0 {
		return nil, errors.New("none of them is ready")
	}
	getBody, err := keepBody(req)
	if err != nil {
		return nil, fmt.Errorf("reading the request: %w", err)
	}
	streamed := req.Body != nil && getBody == nil
	write := req.Method != http.MethodGet && req.Method != http.MethodHead || req.Header.Get("Upgrade") != ""

	for _, replica := range a.replicas {
		response, reason, cause := a.send(req, getBody, replica)
		if cause == nil {
			return response, nil
		}
		err = fmt.Errorf("%s: %w", replica.name, cause)
		if req.Context().Err() == nil {
			replica.markFailed()
			a.metrics.errors.WithLabelValues(reason).Inc()
			klog.FromContext(req.Context()).V(2).Info("Another replica did not answer", "replica", replica.name, "err", cause)
		}
		if write && reason == reasonInterrupted {
			return nil, fmt.Errorf("%w: %w", errInDoubt, err)
		}
		if streamed && reason != reasonDial || req.Context().Err() != nil {
			break
		}
	}
	return nil, err
}

func (a attempts) send(req *http.Request, getBody func() (io.ReadCloser, error), to *replica) (_ *http.Response, reason string, _ error) {
	out := req.Clone(req.Context())
	out.URL.Scheme, out.URL.Host, out.GetBody = "https", to.address, getBody
	if getBody != nil {
		out.Body, _ = getBody()
	} else if req.Body != nil {
		out.Body = io.NopCloser(req.Body) // A failed dial closes it.
	}
	credentials := a.trust.current.Load()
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
		// Passed on, this would blame the client's credentials.
		err = errors.New("it does not accept this replica's certificate")
	default:
		return response, "", nil
	}
	_ = response.Body.Close()
	return nil, reasonRefused, err
}

// keepBody returns nil if the request has no body, or one that must be streamed.
func keepBody(req *http.Request) (func() (io.ReadCloser, error), error) {
	if req.Body == nil || req.ContentLength <= 0 || req.ContentLength > maxKeptBody {
		return nil, nil
	}
	data, err := io.ReadAll(req.Body)
	return func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(data)), nil }, err
}
