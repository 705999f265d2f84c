package revocation

import (
	"maps"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// writerAnnotation has the invite or issue time of the last certificate that wrote a PeerEndpoint.
// It tells a revoked machine's record from its successor's, in whatever order they were written.
const writerAnnotation = v1alpha1.GroupName + "/credential-time"

// maxClockSkew is how far in the future writerAnnotation may be. A replica of the first release
// lets a peer put any value there, which must not protect its record after the upgrade.
const maxClockSkew = time.Minute

// MarkWriter records in a PeerEndpoint that the holder is writing it.
func MarkWriter(peer metav1.Object, h Holder) {
	peer.SetAnnotations(labels.Merge(peer.GetAnnotations(), labels.Set{writerAnnotation: h.since.UTC().Format(time.RFC3339Nano)}))
}

// KeepWriter gives a PeerEndpoint the mark that old has, or none. It is for writes by anyone but the machine.
func KeepWriter(peer, old metav1.Object) {
	annotations := maps.Clone(peer.GetAnnotations())
	delete(annotations, writerAnnotation)
	if mark, ok := old.GetAnnotations()[writerAnnotation]; ok {
		annotations = labels.Merge(annotations, labels.Set{writerAnnotation: mark})
	}
	peer.SetAnnotations(annotations)
}

// AwaitsRemoval tells whether a PeerEndpoint is that of a revoked machine.
func (l *List) AwaitsRemoval(peer metav1.Object) bool {
	r := l.find(targetOfPeer(peer))
	return r != nil && removesPeer(r, peer, time.Now())
}

// targetOfPeer gives a replica or a discovered member a target that no Revocation can name.
func targetOfPeer(peer metav1.Object) target {
	switch role, has := peer.GetLabels()[v1alpha1.LabelRole]; {
	case !has:
		return newTarget(pki.PeerRole, peer.GetNamespace(), peer.GetName())
	case role == v1alpha1.RoleBalancer:
		return newTarget(pki.Balancer, "", peer.GetName())
	}
	return target{}
}

func targetOfCredential(credential *v1alpha1.Credential) target {
	return newTarget(pki.Role(credential.Spec.Role), credential.Namespace, credential.Name)
}

// removesPeer tells whether a Revocation removes a PeerEndpoint. One that a revoked certificate wrote
// is removed whenever it appears. One that no certificate wrote is removed only if it was there
// before, so that an operator can declare the name again.
func removesPeer(r *v1alpha1.Revocation, peer metav1.Object, now time.Time) bool {
	if targetOf(r) != targetOfPeer(peer) {
		return false
	}
	if since, err := time.Parse(time.RFC3339Nano, peer.GetAnnotations()[writerAnnotation]); err == nil && since.Before(now.Add(maxClockSkew)) {
		return !since.After(timeOf(r))
	}
	return r.Status.RemovalTime == nil && !peer.GetCreationTimestamp().After(timeOf(r))
}

func removesCredential(r *v1alpha1.Revocation, credential *v1alpha1.Credential) bool {
	return targetOf(r) == targetOfCredential(credential) && !credential.Spec.InviteTime.After(timeOf(r))
}
