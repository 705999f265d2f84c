package lbprovider

import (
	"cmp"
	"reflect"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// mirrorAction is the write that an LBProvider needs, apart from its status.
type mirrorAction int

const (
	leave mirrorAction = iota
	create
	update
	// makeReal is the update that makes a real LBProvider of a mirror.
	makeReal
	remove
)

func isMirror(object *v1alpha1.LBProvider) bool {
	_, ok := object.Labels[v1alpha1.LabelMirror]
	return ok
}

// leftFile tells whether the object is the mirror of a provider that the leader's file lacks.
func (s *snapshot) leftFile() bool { return s.file == nil && s.object != nil && isMirror(s.object) }

// nextWrite returns what to do with the object, and its content after that. A real LBProvider is the
// user's and is never rewritten, so leaders whose files differ cannot turn one back into a mirror.
func (s *snapshot) nextWrite() (mirrorAction, *v1alpha1.LBProvider) {
	switch {
	case s.file != nil && s.object == nil:
		return create, s.file.mirrorOver(&v1alpha1.LBProvider{ObjectMeta: metav1.ObjectMeta{Name: s.name}})
	case s.file != nil && isMirror(s.object):
		// equality.Semantic would not do: it takes an empty list, which allows nothing, for a missing one.
		if mirror := s.file.mirrorOver(s.object); !reflect.DeepEqual(mirror, s.object) {
			return update, mirror
		}
	case !s.leftFile() || s.configuredElsewhere:
	case len(s.hosts) > 0:
		object := s.object.DeepCopy()
		delete(object.Labels, v1alpha1.LabelMirror)
		// status.default is also true of a file's only provider, which needs no setting to be the default.
		object.Spec.Default = object.Spec.Default || object.Status.Default
		return makeReal, object
	case s.bindings == 0:
		// Until then the mirror keeps the allow list, for hosts that may yet join.
		return remove, s.object
	case s.object.Status.Default && !s.object.Spec.Default:
		// It is not the default now, which status must show. The spec remembers that it was.
		object := s.object.DeepCopy()
		object.Spec.Default = true
		return update, object
	}
	return leave, s.object
}

// mirrorOver returns a copy of object that mirrors the provider. It has nothing of the provider's
// own settings, since tenants can read it.
func (f *fileProvider) mirrorOver(object *v1alpha1.LBProvider) *v1alpha1.LBProvider {
	mirror := object.DeepCopy()
	metav1.SetMetaDataLabel(&mirror.ObjectMeta, v1alpha1.LabelMirror, cmp.Or(f.kind, "custom"))
	mirror.Spec = v1alpha1.LBProviderSpec{Default: f.namedDefault, Allow: f.allow}
	return mirror
}
