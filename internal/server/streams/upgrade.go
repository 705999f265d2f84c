package streams

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gorilla/websocket"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	apifilters "k8s.io/apiserver/pkg/endpoints/filters"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/registry/rest"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/internal/leasestream"
	"github.com/peer-apiserver/peer-apiserver/internal/server/auth"
	"github.com/peer-apiserver/peer-apiserver/internal/server/scheme"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// startTimeout is how long a request waits for a replica that is starting. A refusal would send the
// client to plain heartbeats, which cost a write.
const startTimeout = 10 * time.Second

var (
	errStarting     = errors.New("the replica has yet to list the others")
	errShuttingDown = errors.New("the replica is shutting down")
	errSeparateEtcd = errors.New("--etcd-servers-overrides keeps peerendpoints in another etcd than their leases")
)

// The buffers are small because there is a stream for each peer. Without a CheckOrigin, web pages of
// other sites are refused.
var upgrader = websocket.Upgrader{
	Subprotocols: []string{leasestream.Protocol}, ReadBufferSize: 128, WriteBufferPool: &sync.Pool{},
	Error: func(w http.ResponseWriter, req *http.Request, code int, reason error) {
		scheme.WriteError(w, req, apierrors.NewGenericServerResponse(code, req.Method, peering.Resource("peerendpoints"), "", reason.Error(), 0, true))
	},
}

type contextKey int

const (
	// indirectKey marks a request that came through the APIService, or that impersonates.
	indirectKey contextKey = iota
	// authorizationKey has a stream request's Authorization header.
	authorizationKey
)

// IsStream tells whether a request is for peerendpoints/NAME/stream.
func IsStream(info *request.RequestInfo) bool {
	return info.IsResourceRequest && info.APIGroup == v1alpha1.GroupName && info.APIVersion == v1alpha1.SchemeGroupVersion.Version &&
		info.Resource == "peerendpoints" && info.Subresource == leasestream.Subresource && info.Namespace != "" && len(info.Parts) == 3
}

// WithCredentials notes what streams need from the headers that authentication removes. It belongs
// outside the handler chain.
func (h *Hub) WithCredentials(chain http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if h.isIndirect(req) {
			req = req.WithContext(context.WithValue(req.Context(), indirectKey, true))
		} else if strings.HasSuffix(req.URL.Path, "/"+leasestream.Subresource) {
			req = req.WithContext(context.WithValue(req.Context(), authorizationKey, req.Header.Get("Authorization")))
		}
		chain.ServeHTTP(w, req)
	})
}

func (h *Hub) isIndirect(req *http.Request) bool {
	has := func(header string) bool { return req.Header.Get(header) != "" }
	return has("Impersonate-User") || h.FrontProxyHeaders != nil && slices.ContainsFunc(h.FrontProxyHeaders(), has)
}

// WithStreams serves the requests for streams. It belongs inside the handler chain, and marks them
// as long-running in config, since a request with a timeout cannot be upgraded.
func (h *Hub) WithStreams(api http.Handler, config *genericapiserver.Config) http.Handler {
	otherLongRunning := config.LongRunningFunc
	config.LongRunningFunc = func(req *http.Request, info *request.RequestInfo) bool {
		return IsStream(info) || otherLongRunning(req, info)
	}
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if info, ok := request.RequestInfoFrom(req.Context()); !ok || !IsStream(info) {
			api.ServeHTTP(w, req)
		} else if err := h.open(w, req, cache.NewObjectName(info.Namespace, info.Name)); err != nil {
			scheme.WriteError(w, req, err)
		}
	})
}

// open returns as soon as the stream runs, which frees the request and its stack.
func (h *Hub) open(w http.ResponseWriter, req *http.Request, peer cache.ObjectName) error {
	ctx := req.Context()
	switch {
	case ctx.Value(indirectKey) != nil:
		return apierrors.NewBadRequest("a lease stream goes straight to a replica, as the caller's own user: not through the APIService, and with no impersonation")
	case !slices.Contains(websocket.Subprotocols(req), leasestream.Protocol):
		return apierrors.NewBadRequest("a lease stream is a WebSocket over HTTP/1.1, with the subprotocol " + leasestream.Protocol)
	}
	select {
	case <-h.replicasKnown:
	case <-time.After(startTimeout):
	case <-ctx.Done():
	}
	if err := h.refusal(); err != nil {
		return apierrors.NewServiceUnavailable("send plain heartbeats for now: " + err.Error())
	}
	attributes, err := apifilters.GetAuthorizerAttributes(ctx)
	if err != nil {
		return err
	}
	conn, err := upgrader.Upgrade(pacedUpgrade{w}, req, nil)
	if err != nil {
		return nil // Upgrade has answered.
	}
	conn.SetReadLimit(leasestream.MaxMessageBytes)
	pacePings(conn)
	authorization, _ := ctx.Value(authorizationKey).(string)
	s := &stream{
		hub: h, peer: peer, conn: conn, timer: timer{keys: h.Keys},
		caller: &caller{tls: req.TLS, authorization: authorization, remoteAddress: req.RemoteAddr, attributes: attributes},
	}
	s.keepOpenUntil.Store(new(time.Now().Add(firstMessageTimeout)))
	if h.add(s) {
		go s.serve()
	} else {
		s.close(websocket.CloseGoingAway, "the replica has stopped taking streams")
	}
	return nil
}

// Offering returns the storage of peerendpoints/lease, with answers that offer a stream where one would be taken,
// and that tell joined machines the current URLs.
func (h *Hub) Offering() Heartbeats { return offering{h.Heartbeats, h} }

type offering struct {
	Heartbeats
	hub *Hub
}

func (o offering) Create(ctx context.Context, name string, object runtime.Object, admit rest.ValidateObjectFunc, options *metav1.CreateOptions) (runtime.Object, error) {
	answer, err := o.Heartbeats.Create(ctx, name, object, admit, options)
	if lease, ok := answer.(*peering.PeerLease); ok && err == nil {
		// A replica's own lease must lapse when it is lost, and not be held for it to move.
		lease.Status.StreamOffered = o.hub.refusal() == nil && ctx.Value(indirectKey) == nil && !auth.IsServer(ctx)
		caller, _ := request.UserFrom(ctx)
		lease.Status.Servers = o.hub.replicas.Load().serversFor(caller)
	}
	return answer, err
}
