package overload

import (
	"context"
	"net/http"
	"sync/atomic"
	"time"

	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/endpoints/responsewriter"

	"github.com/peer-apiserver/peer-apiserver/internal/server/scheme"
)

const (
	// maxRequestsOfAPeer includes its watches, and not its heartbeats or open streams.
	maxRequestsOfAPeer = 16
	// errorDelay is shorter than any timeout of an agent.
	errorDelay = 500 * time.Millisecond
)

// LimitRequests holds a peer's requests, other than heartbeats, to its share. It belongs inside the handler chain.
func (s *Shares) LimitRequests(api http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		info, ok := request.RequestInfoFrom(req.Context())
		own := s.of(callerOf(req.Context()))
		if own == nil || ok && info.Verb == "create" && info.Subresource == "lease" {
			api.ServeHTTP(w, req)
			return
		}
		kind := useUpdate
		if req.Method == http.MethodGet {
			kind = useRead
		}
		if err := own.begin(kind, &own.requests, maxRequestsOfAPeer); err != nil {
			scheme.WriteError(w, req, err)
			return
		}
		defer own.requests.Add(-1)
		api.ServeHTTP(w, req)
	})
}

type exchangeKey struct{}

// exchange is what DelayErrors learns from the handler chain.
type exchange struct {
	http.ResponseWriter
	share   atomic.Pointer[share]
	refused atomic.Bool
}

func (e *exchange) Unwrap() http.ResponseWriter { return e.ResponseWriter }

func (e *exchange) WriteHeader(code int) {
	e.refused.Store(code >= http.StatusBadRequest && code < http.StatusInternalServerError)
	e.ResponseWriter.WriteHeader(code)
}

// DelayErrors slows down a peer that keeps being refused, for any reason. A refusal costs nearly as much
// as a renewal, so a client that ignores Retry-After could otherwise take all the CPU.
//
// It belongs outside the handler chain, where a request that waits holds no seat. The chain's authorizer
// must come from NoteCallers.
func (s *Shares) DelayErrors(chain http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if req.TLS == nil || len(req.TLS.PeerCertificates) == 0 {
			chain.ServeHTTP(w, req)
			return
		}
		e := &exchange{ResponseWriter: w}
		chain.ServeHTTP(responsewriter.WrapForHTTP1Or2(e), req.WithContext(context.WithValue(req.Context(), exchangeKey{}, e)))
		if own := e.share.Load(); own != nil && e.refused.Load() && !own.left[useError].Allow() {
			// net/http keeps a short response in its buffer until the handler returns.
			pause(req.Context(), errorDelay)
		}
	})
}

// NoteCallers tells DelayErrors whose request it has. No later filter sees the requests that are forbidden.
func (s *Shares) NoteCallers(inner authorizer.UnconditionalAuthorizer) authorizer.AuthorizerFunc {
	return func(ctx context.Context, a authorizer.Attributes) (authorizer.Decision, string, error) {
		if e, ok := ctx.Value(exchangeKey{}).(*exchange); ok {
			e.share.Store(s.of(a.GetUser()))
		}
		return inner.Authorize(ctx, a)
	}
}

func pause(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}
