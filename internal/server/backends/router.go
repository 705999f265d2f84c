package backends

import (
	"context"
	"net/http"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/endpoints/handlers/responsewriters"
	"k8s.io/apiserver/pkg/endpoints/request"

	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/internal/server/scheme"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	// forwardedHeader marks a request that was sent to the leader, so that it is not sent on again
	// if the lead has moved. A client that sets it gains nothing but a 503.
	forwardedHeader = "X-Peer-Apiserver-For-Leader"
	forwardTimeout  = 10 * time.Second

	lookupTimeout = 2 * time.Second
	// lookupTTL bounds the reads from etcd, which share a connection with the election's renewals.
	lookupTTL = 250 * time.Millisecond

	notLeading = "only the leader knows a binding's backends, and the lead is changing hands"
)

// Router sends the subresource's requests to the leader.
type Router struct {
	Local *Local
	// Address is this replica's, in the form that LeaderAddress returns.
	Address string
	// LeaderAddress returns "" for a leader of a release without the subresource.
	LeaderAddress func(context.Context) (string, error)
	// Forward is the mixed version proxy's.
	Forward func(w http.ResponseWriter, req *http.Request, name, address string)

	// mu guards the result of the last lookup, and is held during one.
	mu        sync.Mutex
	lookedUp  time.Time
	leader    string
	lookupErr error
}

// WrapHandler belongs inside the mixed version proxy's handler, so that it sees a request only after
// authorization, and only once that has reached a replica that serves lbbindings.
func (r *Router) WrapHandler(local http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		info, _ := request.RequestInfoFrom(req.Context())
		if !isForBackends(info) || r.Local.view() != nil {
			local.ServeHTTP(w, req)
		} else if err := r.forward(w, req, info.Name); err != nil {
			responsewriters.ErrorNegotiated(err, scheme.Codecs, v1alpha1.SchemeGroupVersion, w, req)
		}
	})
}

func isForBackends(info *request.RequestInfo) bool {
	return info != nil && info.Subresource == Subresource && info.Verb == "get" && info.Resource == options.LBBindings &&
		info.APIGroup == v1alpha1.GroupName && info.APIVersion == v1alpha1.SchemeGroupVersion.Version
}

// forward returns an error, and writes nothing, if there is no leader to ask.
func (r *Router) forward(w http.ResponseWriter, req *http.Request, name string) error {
	if req.Header.Get(forwardedHeader) != "" {
		return unavailable(notLeading)
	}
	leader, err := r.findLeader(req.Context())
	switch {
	case err != nil:
		return unavailable("only the leader knows a binding's backends: " + err.Error())
	case leader == r.Address:
		// This replica's term is about to begin or has just ended, or the process before it had the lead.
		return unavailable(notLeading)
	case leader == "":
		notFound := apierrors.NewNotFound(v1alpha1.Resource(options.LBBindings), name)
		notFound.ErrStatus.Message = "the leader is of a release that does not serve lbbindings/backends"
		return notFound
	}
	ctx, cancel := context.WithTimeout(req.Context(), forwardTimeout)
	defer cancel()
	req = req.Clone(ctx)
	req.Header.Set(forwardedHeader, "true")
	r.Forward(w, req, "the leader at "+leader, leader)
	return nil
}

func (r *Router) findLeader(ctx context.Context) (string, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if time.Since(r.lookedUp) >= lookupTTL {
		// Other requests share the result, so this one's end must not cancel the lookup.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), lookupTimeout)
		defer cancel()
		r.leader, r.lookupErr = r.LeaderAddress(ctx)
		r.lookedUp = time.Now()
	}
	return r.leader, r.lookupErr
}
