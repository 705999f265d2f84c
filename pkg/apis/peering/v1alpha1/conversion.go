package v1alpha1

import (
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/runtime"
)

func init() {
	localSchemeBuilder.Register(addFieldLabels)
}

// addFieldLabels declares the fields that a field selector may name.
func addFieldLabels(scheme *runtime.Scheme) error {
	for kind, fields := range map[string][]string{
		"PeerEndpoint": {"spec.drain", "spec.nodeName", "spec.providerID", "spec.version", "spec.zone"},
		"LBBinding":    {"spec.provider"},
		"Invitation":   {"spec.provider", "spec.role"},
		"Credential":   {"spec.invitation", "spec.provider", "spec.role"},
		"Revocation":   {"spec.name", "spec.namespace", "spec.role"},
	} {
		if err := scheme.AddFieldLabelConversionFunc(SchemeGroupVersion.WithKind(kind), selectable(fields...)); err != nil {
			return err
		}
	}
	return nil
}

func selectable(specFields ...string) runtime.FieldLabelConversionFunc {
	known := append([]string{"metadata.name", "metadata.namespace"}, specFields...)
	return func(label, value string) (string, string, error) {
		if !slices.Contains(known, label) {
			return "", "", fmt.Errorf("cannot select on field %q: use one of %s", label, strings.Join(known, ", "))
		}
		return label, value, nil
	}
}
