package service

import (
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// These annotations list, with commas, the keys that an object got from its binding's parameters.
// They are how a later call, in any process, tells a key that the binding has dropped from one that
// someone else has added.
const (
	annotationManagedLabels      = v1alpha1.GroupName + "/managed-labels"
	annotationManagedAnnotations = v1alpha1.GroupName + "/managed-annotations"
)

// ownDomain starts the keys of the provider's own labels and annotations.
const ownDomain = v1alpha1.GroupName + "/"

// isReservedLabel tells whether a label says which Service a slice or an Endpoints object belongs
// to, or which controller acts on it. A binding's labels are copied to those objects, so with
// such a label it could add its peers to another Service.
func isReservedLabel(key string) bool {
	domains := []string{ownDomain, "endpoints.kubernetes.io/", "endpointslice.kubernetes.io/", "multicluster.kubernetes.io/"}
	return key == discoveryv1.LabelServiceName || key == corev1.IsHeadlessService ||
		slices.ContainsFunc(domains, func(domain string) bool { return strings.HasPrefix(key, domain) })
}

func checkLabel(key, value string) error {
	parameter := parameterLabelPrefix + key
	if problems := validation.IsQualifiedName(key); len(problems) > 0 {
		return provider.Unsupported("parameters: %s: %q is not a label's key: %s", parameter, key, problems[0])
	}
	if isReservedLabel(key) {
		return provider.Unsupported("parameters: %s: this label is reserved for the controllers of Services and their endpoints", parameter)
	}
	if len(validation.IsValidLabelValue(value)) > 0 {
		return badParameter(parameter, value, "a label's value: at most 63 letters, digits, hyphens, underscores and dots, starting and ending with a letter or digit")
	}
	return nil
}

func checkAnnotation(key string) error {
	parameter := parameterAnnotationPrefix + key
	// Unlike a label's, the domain of an annotation may have capitals.
	if problems := validation.IsQualifiedName(strings.ToLower(key)); len(problems) > 0 {
		return provider.Unsupported("parameters: %s: %q is not an annotation's key: %s", parameter, key, problems[0])
	}
	if strings.HasPrefix(key, ownDomain) {
		return provider.Unsupported("parameters: %s: the annotations of %s are reserved", parameter, v1alpha1.GroupName)
	}
	return nil
}

// addManaged adds a binding's labels and annotations to the result of ownedMeta, and records their keys.
func addManaged(meta *metav1.ObjectMeta, labels, annotations map[string]string) {
	maps.Copy(meta.Labels, labels)
	maps.Copy(meta.Annotations, annotations)
	for record, managed := range map[string]map[string]string{annotationManagedLabels: labels, annotationManagedAnnotations: annotations} {
		if len(managed) > 0 {
			meta.Annotations[record] = strings.Join(slices.Sorted(maps.Keys(managed)), ",")
		}
	}
}

// mergeMeta sets want's labels and annotations, removes those that the binding set earlier and
// want lacks, and keeps any others.
func mergeMeta(into, want *metav1.ObjectMeta) {
	for key := range strings.SplitSeq(into.Annotations[annotationManagedLabels], ",") {
		delete(into.Labels, key)
	}
	for key := range strings.SplitSeq(into.Annotations[annotationManagedAnnotations], ",") {
		delete(into.Annotations, key)
	}
	delete(into.Annotations, annotationManagedLabels)
	delete(into.Annotations, annotationManagedAnnotations)
	into.Labels = labels.Merge(into.Labels, want.Labels)
	into.Annotations = labels.Merge(into.Annotations, want.Annotations)
}
