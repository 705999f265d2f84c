// Package joining answers the two calls of internal/join: a machine joins with a token, and renews with its key.
//
// The calls come ahead of authentication, and use the storage directly. So they pass no admission
// plugin, fairness queue or audit log, and work while the host cluster is down.
package joining

import (
	"context"
	"encoding/json"
	"net/http"
	"sync"
	"time"

	"golang.org/x/time/rate"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/registry/rest"
	"k8s.io/component-base/metrics"

	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/server/auth"
	"github.com/peer-apiserver/peer-apiserver/internal/server/revocation"
)

const (
	// callTimeout bounds the arrival of a body and the wait for an answer together.
	callTimeout = 20 * time.Second
	// storageTimeout bounds the reads and writes for one batch of joins.
	storageTimeout = 10 * time.Second
)

// Config is what the two calls work with.
type Config struct {
	CAs pki.Set
	// Lifetime is that of a machine's certificate.
	Lifetime time.Duration
	// ServerURLs returns where machines reach the server now.
	ServerURLs func() []string

	Invitations      rest.Getter
	InvitationStatus rest.Updater
	Credentials      rest.StandardStorage
	Peers            rest.Getter
	Revocations      *revocation.List

	// Cluster is nil unless replicas can join.
	Cluster *Cluster

	// Behind reports whether heartbeats need all that this replica can do.
	Behind          func() bool
	RegisterMetrics func(...metrics.Registerable)
}

type service struct {
	Config
	limits     *limits
	refusalLog *rate.Limiter

	mu sync.Mutex
	// waiting has an entry for each token that a goroutine is working for.
	waiting map[token][]*applicant
}

// WithCalls answers the two calls, and passes every other request to chain.
func WithCalls(chain http.Handler, config Config) http.Handler {
	config.RegisterMetrics(joins, renewals)
	s := &service{Config: config, limits: newLimits(config.Behind), refusalLog: rate.NewLimiter(1, 50), waiting: map[token][]*applicant{}}
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		switch req.URL.Path {
		case join.PathJoin:
			s.serve(w, req, joins, s.join)
		case join.PathRenew:
			s.serve(w, req, renewals, s.renew)
		default:
			chain.ServeHTTP(w, req)
		}
	})
}

// call is one request, and what is known of its caller.
type call struct {
	*http.Request
	// machine is set once the caller has proved that it has a secret or a key. Nothing that a
	// stranger sends is logged, since it may be a secret in the wrong field.
	machine string
}

func (s *service) serve(w http.ResponseWriter, req *http.Request, results *metrics.CounterVec, answer func(context.Context, *call) (*join.Grant, error)) {
	began := time.Now()
	ctx, cancel := context.WithTimeout(auth.AsServer(req.Context()), callTimeout)
	defer cancel()
	if req.ContentLength != 0 {
		// This fails only if the connection is closed already.
		_ = http.NewResponseController(w).SetReadDeadline(began.Add(callTimeout))
	}
	w.Header().Set("Content-Type", runtime.ContentTypeJSON)
	w.Header().Set("Cache-Control", "no-store")

	c := &call{Request: req}
	var grant *join.Grant
	var err error = apierrors.NewMethodNotSupported(schema.GroupResource{Resource: "machines"}, "anything but POST")
	if req.Method == http.MethodPost {
		grant, err = answer(ctx, c)
	}
	if err != nil {
		status := s.report(ctx, c, results, err)
		// One HTTP/2 connection can carry hundreds of requests at once, so k8s.io/apiserver closes a
		// stranger's after the first. Only a known machine that is told to wait keeps its own.
		if req.ProtoMajor == 2 && (c.machine == "" || status.Code != http.StatusTooManyRequests) {
			w.Header().Set("Connection", "close")
		}
		pause(ctx, refusalDelay-time.Since(began))
		writeStatus(w, status)
		return
	}
	results.WithLabelValues(resultGranted).Inc()
	_ = json.NewEncoder(w).Encode(grant) // The client may have gone.
}

// newGrant returns all of a Grant but its certificate.
func (s *service) newGrant(role pki.Role) *join.Grant {
	grant := &join.Grant{ServerCA: string(s.CAs[pki.Serving].Cert), ServerURLs: s.ServerURLs()}
	if role == pki.Balancer {
		grant.ReplicaCA = string(s.CAs[pki.Replica].Cert)
	}
	return grant
}
