package balancer

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"strings"
	"sync/atomic"

	"k8s.io/klog/v2"
	kjson "sigs.k8s.io/json"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// handler answers the remote protocol. TLS has already checked the caller.
type handler struct {
	plane     hostlb.Provider
	fence     *fence
	epoch     atomic.Pointer[string]
	changes   *changeLog
	addresses *addresses
	// joined tells whether the host is one of an LBProvider's.
	joined func() bool
}

func newHandler(plane hostlb.Provider, fence *fence, addresses *addresses) *handler {
	h := &handler{plane: plane, fence: fence, changes: newChangeLog(), addresses: addresses, joined: func() bool { return false }}
	h.newEpoch()
	return h
}

// newEpoch changes the epoch in replies to pings, which makes the server send every balancer again.
func (h *handler) newEpoch() { h.epoch.Store(new(rand.Text())) }

func (h *handler) routes() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("POST "+protocol.PathPing, call(h.ping))
	mux.Handle("POST "+protocol.PathEnsure, call(h.ensure))
	mux.Handle("POST "+protocol.PathDelete, call(h.delete))
	mux.Handle("POST "+protocol.PathGet, call(h.plane.Get))
	mux.Handle("POST "+protocol.PathList, call(h.list))
	mux.Handle("POST "+protocol.PathConnected, call(h.connected))
	mux.Handle("POST "+protocol.PathBackends, call(h.backends))
	mux.Handle("POST "+protocol.PathChanges, call(h.changes.poll))
	mux.Handle("POST "+protocol.PathAnnounce, call(h.announce))
	mux.Handle("POST "+protocol.PathAddresses, call(h.addresses.poll))
	mux.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) {
		fail(w, &protocol.Error{Code: protocol.CodeUnimplemented, Message: "no such call; this host speaks version 1 of the remote protocol, by POST"})
	})
	return mux
}

func (h *handler) ping(ctx context.Context, ping protocol.Ping) (protocol.PingReply, error) {
	return protocol.PingReply{Epoch: *h.epoch.Load()}, h.fence.observe(ctx, ping.Term)
}

// ensureCall is protocol.Ensure, along with the spec fields that this release does not know.
type ensureCall struct {
	protocol.Ensure
	unknown []string
}

func (c *ensureCall) UnmarshalJSON(data []byte) error {
	unknown, err := kjson.UnmarshalStrict(data, &c.Ensure, kjson.DisallowUnknownFields)
	for _, field := range unknown {
		if f, ok := errors.AsType[kjson.FieldError](field); ok && strings.HasPrefix(f.FieldPath(), "spec.") {
			c.unknown = append(c.unknown, f.FieldPath())
		}
	}
	return err
}

func (h *handler) ensure(ctx context.Context, c ensureCall) (status provider.Status, err error) {
	if err := validateRef(c.Ref); err != nil {
		return status, err
	}
	backends, skipped, err := usableBackends(c.Backends)
	if err != nil {
		return status, err
	}
	c.Backends = backends
	err = h.fence.pass(ctx, c.ID, c.Stamp, func() error {
		err := validateSpec(c.Spec, c.unknown)
		if err == nil && len(c.Spec.Floating) > 0 && !h.joined() {
			// It would get past --allowed-addresses.
			err = provider.NotAllowed("spec.floating: only a host that has joined an LBProvider takes the addresses of a pool")
		}
		if err == nil {
			status, err = h.plane.Ensure(ctx, c.Request)
		}
		if err == nil {
			h.addresses.setBehind(c.ID, c.Fallback)
			h.addresses.applied(c.Stamp)
		}
		if _, refused := errors.AsType[*provider.RefusedError](err); refused {
			refusal := protocol.ErrorFor(err)
			refusal.AcceptedSpec = h.plane.Spec(c.ID)
			// Of what Check refuses, only an address is NotAllowed. The provider's allow list has admitted it already.
			if refusal.Code == protocol.CodeNotAllowed && h.plane.Check(ctx, c.Spec) != nil {
				refusal.Message += "; add it to peer-balancer's --allowed-addresses"
			}
			return refusal
		}
		return err
	})
	status.Skipped = append(status.Skipped, skipped...)
	logChange(ctx, "Ensure", c.Ref, err)
	return status, err
}

func (h *handler) delete(ctx context.Context, c protocol.Delete) (struct{}, error) {
	if err := validateID(c.ID); err != nil {
		return struct{}{}, err
	}
	err := h.fence.pass(ctx, c.ID, c.Stamp, func() error {
		h.addresses.setBehind(c.ID, false)
		return h.plane.Delete(ctx, c.Balancer)
	})
	logChange(ctx, "Delete", c.Ref, err)
	return struct{}{}, err
}

func (h *handler) announce(ctx context.Context, c protocol.Announce) (struct{}, error) {
	if err := validateOrders(&c); err != nil {
		return struct{}{}, err
	}
	return struct{}{}, h.fence.pass(ctx, announceGate, c.Stamp, func() error {
		h.addresses.setOrders(ctx, c)
		return nil
	})
}

func (h *handler) list(ctx context.Context, _ struct{}) (protocol.ListReply, error) {
	refs, err := h.plane.List(ctx)
	reply := protocol.ListReply{Balancers: append([]provider.Ref{}, refs...), Addresses: map[string][]netip.Addr{}}
	for _, ref := range refs {
		if spec := h.plane.Spec(ref.ID); spec != nil && len(spec.Addresses) > 0 {
			reply.Addresses[ref.ID] = spec.Addresses
		}
	}
	return reply, err
}

func (h *handler) connected(ctx context.Context, ref provider.Ref) (protocol.ConnectedReply, error) {
	names, err := h.plane.Connected(ctx, ref)
	return protocol.ConnectedReply{Backends: append([]string{}, names...)}, err
}

func (h *handler) backends(ctx context.Context, ref provider.Ref) (protocol.BackendsReply, error) {
	servers, err := h.plane.Observe(ctx, ref.ID)
	return protocol.BackendsReply{Backends: append([]provider.BackendReport{}, hostlb.ByBackend(servers)...)}, err
}

func logChange(ctx context.Context, call string, ref provider.Ref, err error) {
	logger := klog.FromContext(ctx).WithValues("call", call, "binding", klog.KRef(ref.Namespace, ref.Name), "id", ref.ID)
	if err != nil {
		logger.Error(err, "Did not change a balancer")
	} else {
		logger.V(2).Info("Changed a balancer")
	}
}

// call turns a function into one of the protocol's calls.
func call[Message, Reply any](answer func(context.Context, Message) (Reply, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var message Message
		body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, protocol.MaxMessageBytes))
		if err == nil {
			err = json.Unmarshal(bytes.TrimPrefix(body, []byte("\ufeff")), &message)
		}
		if err != nil {
			fail(w, invalid("cannot read the request: %v", err))
			return
		}
		reply, err := answer(r.Context(), message)
		if err != nil {
			fail(w, protocol.ErrorFor(err))
			return
		}
		respond(w, http.StatusOK, reply)
	}
}

func invalid(format string, args ...any) *protocol.Error {
	return &protocol.Error{Code: protocol.CodeInvalid, Message: fmt.Sprintf("%.1024s", fmt.Sprintf(format, args...))}
}

func fail(w http.ResponseWriter, err *protocol.Error) { respond(w, err.HTTPStatus(), err) }

func respond[Reply any](w http.ResponseWriter, status int, reply Reply) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	// A caller that has gone will call again.
	_ = json.NewEncoder(w).Encode(reply)
}
