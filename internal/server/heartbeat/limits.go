package heartbeat

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/endpoints/request"

	"github.com/peer-apiserver/peer-apiserver/internal/server/bodylimit"
	"github.com/peer-apiserver/peer-apiserver/internal/server/scheme"
)

const (
	maxHeartbeatsInFlight = 2048
	maxHeartbeatBytes     = 16 << 10
	heartbeatTimeout      = 10 * time.Second
)

func isHeartbeat(info *request.RequestInfo) bool {
	return info.IsResourceRequest && info.Verb == "create" && info.Resource == "peerendpoints" && info.Subresource == "lease"
}

// serveFunc serves a heartbeat, or writes nothing and returns false to leave it to k8s.io/apiserver's handler.
type serveFunc func(w http.ResponseWriter, req *http.Request, info *request.RequestInfo, body []byte) bool

// withLimits bounds the size, number and duration of heartbeats. They count as long-running
// requests, which exempts them from the limits that other requests share: there, a flood of
// lists or writes could make every peer look dead. These limits replace the shared ones.
func withLimits(handler http.Handler, serve serveFunc) http.Handler {
	slots := make(chan struct{}, maxHeartbeatsInFlight)
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		info, ok := request.RequestInfoFrom(req.Context())
		if !ok || !isHeartbeat(info) {
			handler.ServeHTTP(w, req)
			return
		}
		// Read the body first, so that a slow sender does not occupy a slot.
		body, err := bodylimit.Read(req, "heartbeat", maxHeartbeatBytes)
		if err != nil {
			scheme.WriteError(w, req, err)
			return
		}
		select {
		case slots <- struct{}{}:
			defer func() { <-slots }()
		default:
			scheme.WriteError(w, req, apierrors.NewTooManyRequests("too many heartbeats at once", 1))
			return
		}
		ctx, cancel := context.WithTimeout(req.Context(), heartbeatTimeout)
		defer cancel()
		req = req.WithContext(ctx)
		if !serve(w, req, info, body) {
			req.Body = io.NopCloser(bytes.NewReader(body))
			handler.ServeHTTP(w, req)
		}
	})
}
