package heartbeat

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// fieldManager is the same for every process. So when a process restarts with fewer settings,
// server-side apply removes the fields that it has dropped.
const fieldManager = "peer-heartbeat"

// register writes the object and returns it, unless it no longer has a resourceVersion that is given.
// With LeaseOnly it does nothing, and returns an empty object.
//
// writePending means that the write failed, but the stored object is close enough to hold the lease
// on. The caller must then retry the write in the background.
func (h *Heartbeat) register(ctx context.Context, resourceVersion string) (_ *v1alpha1.PeerEndpoint, writePending bool, err error) {
	if h.config.Registration == LeaseOnly {
		return &v1alpha1.PeerEndpoint{}, false, nil
	}
	writing, cancel := withPatientTimeout(ctx, maxTimeout)
	defer cancel()
	peer, err := h.write(writing, resourceVersion)
	if apierrors.IsInternalError(err) || writing.Err() != nil && err != nil {
		// These are the errors of an admission webhook that is down. Heartbeats bypass admission,
		// so a restarted peer whose object is still right can rejoin without the write.
		if stored := h.storedIfEquivalent(ctx); stored != nil {
			klog.FromContext(ctx).Error(err, "Cannot write the object; holding its lease as it is, since its labels, addresses and ports are right")
			return stored, true, nil
		}
	}
	return peer, false, err
}

func (h *Heartbeat) write(ctx context.Context, resourceVersion string) (*v1alpha1.PeerEndpoint, error) {
	write := h.apply
	if h.config.Registration == Replace {
		write = h.replace
	}
	peer, err := write(ctx, resourceVersion)
	if err != nil {
		return nil, err
	}
	// If another field manager has set different ports, a heartbeat would make the peer Ready on a
	// port that this process may not serve.
	for _, want := range h.config.Peer.Spec.Ports {
		if !slices.ContainsFunc(peer.Spec.Ports, func(have v1alpha1.PeerPort) bool { return have.Port == want.Port }) {
			return nil, fmt.Errorf("someone else has set spec.ports, and without the port %d; make the two agree, or hold only the lease", want.Port)
		}
	}
	klog.FromContext(ctx).Info("Registered", "addresses", peer.Spec.Addresses, "drain", peer.Spec.Drain)
	return peer, nil
}

// retryWrite retries until the write succeeds. It runs in its own goroutine, so that it never
// delays a heartbeat.
func (h *Heartbeat) retryWrite(ctx context.Context) {
	_ = wait.PollUntilContextCancel(ctx, maxRetryDelay, false, func(ctx context.Context) (bool, error) {
		ctx, cancel := context.WithTimeout(ctx, maxTimeout)
		defer cancel()
		_, err := h.write(ctx, "")
		return err == nil, nil
	})
}

// storedIfEquivalent returns the stored object if it has a lease and the wanted labels, addresses
// and ports, so that it gets the same traffic as Config.Peer would. Otherwise it returns nil.
func (h *Heartbeat) storedIfEquivalent(ctx context.Context) *v1alpha1.PeerEndpoint {
	ctx, cancel := context.WithTimeout(ctx, maxRetryDelay)
	defer cancel()
	want := h.desired()
	have, err := h.config.Client.Get(ctx, want.Name, metav1.GetOptions{})
	if err != nil || have.Spec.Lease == nil || !hasLabels(have, want.Labels) ||
		!slices.Equal(have.Spec.Addresses, want.Spec.Addresses) || !slices.EqualFunc(have.Spec.Ports, want.Spec.Ports, samePort) {
		return nil
	}
	return have
}

func samePort(a, b v1alpha1.PeerPort) bool {
	return a.Name == b.Name && a.Port == b.Port && cmp.Or(a.Protocol, v1alpha1.ProtocolTCP) == cmp.Or(b.Protocol, v1alpha1.ProtocolTCP)
}

// desired is Config.Peer with the current addresses. It leaves out status, resourceVersion and the
// like, which are set if the caller read Config.Peer from the server.
func (h *Heartbeat) desired() *v1alpha1.PeerEndpoint {
	peer := h.config.Peer.DeepCopy()
	peer.Spec.Addresses = slices.Clone(h.currentAddresses())
	return &v1alpha1.PeerEndpoint{
		TypeMeta: metav1.TypeMeta{APIVersion: v1alpha1.SchemeGroupVersion.String(), Kind: "PeerEndpoint"},
		ObjectMeta: metav1.ObjectMeta{
			Namespace: peer.Namespace, Name: peer.Name, Labels: peer.Labels, Annotations: peer.Annotations,
		},
		Spec: peer.Spec,
	}
}

func (h *Heartbeat) apply(ctx context.Context, resourceVersion string) (*v1alpha1.PeerEndpoint, error) {
	desired := h.desired()
	desired.ResourceVersion = resourceVersion
	fields, err := runtime.DefaultUnstructuredConverter.ToUnstructured(desired)
	if err != nil {
		return nil, err
	}
	delete(fields, "status")
	send := func() (*v1alpha1.PeerEndpoint, error) {
		patch, err := json.Marshal(fields)
		if err != nil {
			return nil, err
		}
		return h.config.Client.Patch(ctx, h.config.Peer.Name, types.ApplyPatchType, patch, metav1.PatchOptions{FieldManager: fieldManager})
	}

	peer, err := send()
	var status apierrors.APIStatus
	if !apierrors.HasStatusCause(err, metav1.CauseTypeFieldManagerConflict) || !errors.As(err, &status) {
		return peer, err
	}
	// Drop the conflicting fields and apply the rest. Forcing them would start a fight with their
	// other manager, such as a GitOps controller.
	for _, cause := range status.Status().Details.Causes {
		klog.FromContext(ctx).Info("Leaving a field as someone else has set it", "field", cause.Field, "detail", cause.Message)
		unstructured.RemoveNestedField(fields, splitFieldPath(cause.Field)...)
	}
	return send()
}

// splitFieldPath splits a path such as .spec.weight. Keys of labels and
// annotations may have dots of their own.
func splitFieldPath(path string) []string {
	path = strings.TrimPrefix(path, ".")
	if strings.HasPrefix(path, "metadata.") {
		return strings.SplitN(path, ".", 3)
	}
	return strings.Split(path, ".")
}

func (h *Heartbeat) replace(ctx context.Context, resourceVersion string) (*v1alpha1.PeerEndpoint, error) {
	desired := h.desired()
	peer, err := h.config.Client.Get(ctx, desired.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return h.config.Client.Create(ctx, desired, metav1.CreateOptions{FieldManager: fieldManager})
	}
	if err != nil {
		return nil, err
	}
	if !hasLabels(peer, desired.Labels) {
		// Someone else made this object. With their finalizers and owner references, they would
		// still control its deletion.
		peer.Finalizers, peer.OwnerReferences = nil, nil
	}
	peer.Labels = labels.Merge(peer.Labels, desired.Labels)
	peer.Annotations = labels.Merge(peer.Annotations, desired.Annotations)
	desired.Spec.Drain = peer.Spec.Drain
	peer.Spec = desired.Spec
	// The resourceVersion keeps this from undoing a drain that was set meanwhile.
	peer.ResourceVersion = cmp.Or(resourceVersion, peer.ResourceVersion)
	return h.config.Client.Update(ctx, peer, metav1.UpdateOptions{FieldManager: fieldManager})
}

func hasLabels(peer *v1alpha1.PeerEndpoint, want map[string]string) bool {
	return labels.SelectorFromValidatedSet(want).Matches(labels.Set(peer.Labels))
}
