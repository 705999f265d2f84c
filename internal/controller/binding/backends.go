package binding

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/verdict"
	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/view"
	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// Backends asks the provider what a binding's balancer sees, and returns where its traffic goes. The
// error is NotFound for an unknown binding, and ServiceUnavailable while this term cannot tell.
func (c *Controller) Backends(ctx context.Context, namespace, name string) (*v1alpha1.LBBindingBackends, error) {
	if !c.started.Load() {
		return nil, apierrors.NewServiceUnavailable("the leader is still reading the peers and bindings")
	}
	c.mu.Lock()
	e := c.entries[cache.NewObjectName(namespace, name)]
	c.mu.Unlock()
	if e == nil {
		return nil, apierrors.NewNotFound(v1alpha1.Resource("lbbindings"), name)
	}
	hosts, reportErr := e.queue.caller.ReportBackends(ctx, e.ref)
	if errors.Is(reportErr, providerconfig.ErrNotLeader) {
		return nil, apierrors.NewServiceUnavailable(reportErr.Error())
	}
	in, err := c.viewInput(e, hosts, reportErr)
	if err != nil {
		return nil, err
	}
	connected := sync.OnceValues(func() ([]string, error) { return e.queue.caller.Connected(ctx, e.ref) })
	if in.Applied != nil && (errors.Is(reportErr, errors.ErrUnsupported) || reportErr == nil && in.Verdicts == nil) {
		// Without an answer the view only lacks the backends that are no longer selected.
		in.Connected, _ = connected()
	}
	result := &v1alpha1.LBBindingBackends{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}, Backends: view.Backends(in)}
	for i := range result.Backends {
		if backend := &result.Backends[i]; !backend.Node {
			backend.DrainWaitsFor = c.drainWaitsFor(e, backend.Name, connected)
		}
	}
	return result, nil
}

// viewInput puts a provider's answer together with what this term knows of the binding.
func (c *Controller) viewInput(e *entry, hosts []provider.HostReport, reportErr error) (view.Input, error) {
	in := view.Input{PeerReady: func(name string) *metav1.Condition { return c.peerReady(e.key.Namespace, name) }}
	noBalancer := errors.Is(reportErr, provider.ErrNotFound)
	switch {
	case reportErr == nil:
		in.Hosts, in.Verdicts = hosts, verdict.Merge(hosts)
	case !errors.Is(reportErr, errors.ErrUnsupported) && !noBalancer:
		in.Hosts = []provider.HostReport{{Unknown: reportErr.Error()}}
	}
	c.mu.Lock()
	binding, latest, shown := e.binding, e.latest, e.outcome
	if binding != nil {
		in.Selected, in.Nodes = c.catalog.Snapshot(e.group).Backends, binding.Spec.NodeSelector != nil
	}
	inherited := e.appliedSpec != nil
	c.mu.Unlock()
	switch {
	case binding == nil:
		return in, apierrors.NewNotFound(v1alpha1.Resource("lbbindings"), e.key.Name)
	case latest == nil || shown == nil && in.Verdicts == nil:
		return in, apierrors.NewServiceUnavailable(fmt.Sprintf("the leader is still waiting for the provider of the binding %s", e.key))
	}

	in.Applied = latest.applied
	in.WaitReason, in.WaitMessage = latest.notProgrammed()
	if in.Applied == nil && inherited && !noBalancer {
		if in.Applied = c.inheritedPlan(e); in.Applied == nil || in.Verdicts == nil {
			return in, apierrors.NewServiceUnavailable(fmt.Sprintf("the leader does not know the backends of the binding %s: %s", e.key, in.WaitMessage))
		}
	}
	if in.Verdicts == nil && shown.verdicts != nil {
		// Status outlasts a short silence, and the view must agree with it.
		in.Verdicts = shown.verdicts.Backends
	} else if in.Verdicts == nil && shown.lastVerdicts() != nil {
		in.LastVerdicts = shown.lastVerdicts().Backends
	}
	return in, nil
}

// peerReady returns a peer's Ready condition, or nil if there is no such peer.
func (c *Controller) peerReady(namespace, name string) *metav1.Condition {
	peer, err := c.peers.PeerEndpoints(namespace).Get(name)
	if err != nil {
		return nil
	}
	return cmp.Or(meta.FindStatusCondition(peer.Status.Conditions, v1alpha1.ConditionReady), &metav1.Condition{Reason: v1alpha1.ReasonPending})
}

// drainWaitsFor says what one binding's part in a peer's drain waits for, or returns "".
func (c *Controller) drainWaitsFor(e *entry, peer string, connected func() ([]string, error)) string {
	c.mu.Lock()
	d := c.draining[cache.NewObjectName(e.key.Namespace, peer)]
	if d == nil {
		c.mu.Unlock()
		return ""
	}
	progress := e.tracker.ProgressOf(d)
	c.mu.Unlock()
	if progress.Over(time.Now()) {
		return ""
	}
	return d.WaitingFor(e.key.Name, progress, connected)
}
