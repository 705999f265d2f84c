package config

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/peer-apiserver/peer-apiserver/internal/cidr"
	"github.com/peer-apiserver/peer-apiserver/internal/portrange"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/validation"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// Allow limits what bindings may ask of a provider. A list that is left out allows
// everything, and an empty one nothing.
type Allow struct {
	// Namespaces are those whose bindings may use the provider.
	Namespaces []string `json:"namespaces,omitempty"`
	// Ports are the numbers and ranges, such as 1024-9999, that a binding may listen on.
	Ports []PortRange `json:"ports,omitempty"`
	// Addresses are the networks that spec.addresses may be in.
	Addresses []string `json:"addresses,omitempty"`
	// Parameters are the keys that spec.parameters may have; * stands for any text.
	Parameters []string `json:"parameters,omitempty"`
	// NodeSelector set to false forbids spec.nodeSelector.
	NodeSelector *bool `json:"nodeSelector,omitempty"`

	// NamespaceSelector must also match a binding's namespace. Only an LBProvider has one, not the file.
	NamespaceSelector *metav1.LabelSelector `json:"-"`
	// NamespaceLabels is asked only if there is a selector. It is nil on a standalone
	// server, where a namespace has only the label kubernetes.io/metadata.name.
	NamespaceLabels NamespaceLabels `json:"-"`
}

// NamespaceLabels returns the labels of a namespace of the host cluster. It must not block.
type NamespaceLabels func(namespace string) (labels.Set, error)

// AllowFromAPI returns the allow list of an LBProvider. It shares no memory with in.
func AllowFromAPI(in *v1alpha1.ProviderAllow, namespaceLabels NamespaceLabels) Allow {
	in = in.DeepCopy()
	return Allow{
		Namespaces: in.Namespaces, Addresses: in.Addresses, Parameters: in.Parameters, NodeSelector: in.NodeSelector,
		Ports:             convertList(in.Ports, func(ports intstr.IntOrString) PortRange { return PortRange(ports.String()) }),
		NamespaceSelector: in.NamespaceSelector, NamespaceLabels: namespaceLabels,
	}
}

// ToAPI returns the allow list as an LBProvider has it. It shares no memory with a.
func (a *Allow) ToAPI() v1alpha1.ProviderAllow {
	out := v1alpha1.ProviderAllow{
		Namespaces: a.Namespaces, Addresses: a.Addresses, Parameters: a.Parameters, NodeSelector: a.NodeSelector,
		Ports:             convertList(a.Ports, func(ports PortRange) intstr.IntOrString { return intstr.Parse(string(ports)) }),
		NamespaceSelector: a.NamespaceSelector,
	}
	return *out.DeepCopy()
}

// convertList keeps a nil list nil, and an empty one empty.
func convertList[In, Out any](in []In, convert func(In) Out) []Out {
	if in == nil {
		return nil
	}
	out := make([]Out, len(in))
	for i, item := range in {
		out[i] = convert(item)
	}
	return out
}

// PortRange is a port, or two joined by a hyphen.
type PortRange string

// UnmarshalJSON also takes a bare number, which is how YAML reads a lone port.
func (r *PortRange) UnmarshalJSON(data []byte) error {
	*r = PortRange(strings.Trim(string(data), `"`))
	return nil
}

// Validate returns all that is wrong with the allow list, by the rules of an LBProvider's.
func (a *Allow) Validate(at *field.Path) field.ErrorList {
	var internal peering.ProviderAllow
	if err := v1alpha1.Convert_v1alpha1_ProviderAllow_To_peering_ProviderAllow(new(a.ToAPI()), &internal, nil); err != nil {
		return field.ErrorList{field.InternalError(at, err)}
	}
	return validation.ValidateProviderAllow(&internal, at)
}

// Networks returns Addresses, parsed.
func (a *Allow) Networks() []netip.Prefix {
	var networks []netip.Prefix
	for _, text := range a.Addresses {
		if network, err := cidr.Parse(text); err == nil {
			networks = append(networks, network)
		}
	}
	return networks
}

// CheckNamespace refuses a namespace that may not use the provider of this name. If the
// namespace's labels are needed and not known, the error is no refusal.
func (a *Allow) CheckNamespace(namespace, providerName string) error {
	if a.Namespaces != nil && !slices.Contains(a.Namespaces, namespace) {
		return provider.NotAllowed("spec.provider: %s may not be used from the namespace %s", providerName, namespace)
	}
	if a.NamespaceSelector == nil {
		return nil
	}
	selector, err := metav1.LabelSelectorAsSelector(a.NamespaceSelector)
	if err != nil || selector.Empty() {
		return err
	}
	has := labels.Set{corev1.LabelMetadataName: namespace}
	if a.NamespaceLabels != nil {
		if has, err = a.NamespaceLabels(namespace); err != nil {
			return fmt.Errorf("cannot tell whether the namespace %s may use the provider %s: %w", namespace, providerName, err)
		}
	}
	if !selector.Matches(has) {
		return provider.NotAllowed("spec.provider: %s may not be used from the namespace %s, whose labels do not match %s", providerName, namespace, selector)
	}
	return nil
}

// Check refuses a spec that the allow list does not permit in the namespace. See CheckNamespace for other errors.
func (a *Allow) Check(namespace string, spec *v1alpha1.LBBindingSpec) error {
	if err := a.CheckNamespace(namespace, spec.Provider); err != nil {
		return err
	}
	if a.NodeSelector != nil && !*a.NodeSelector && spec.NodeSelector != nil {
		return provider.NotAllowed("spec.nodeSelector: the provider %s allows only peerSelector", spec.Provider)
	}
	for _, port := range spec.Ports {
		if a.Ports != nil && !slices.ContainsFunc(a.Ports, func(r PortRange) bool {
			low, high, ok := portrange.Parse(string(r))
			return ok && low <= port.Port && port.Port <= high
		}) {
			return provider.NotAllowed("spec.ports: %d is not among the ports that the provider %s allows, %v", port.Port, spec.Provider, a.Ports)
		}
	}
	for _, text := range spec.Addresses {
		address, _ := netip.ParseAddr(text) // One that does not parse is in no network.
		address = address.Unmap()
		if a.Addresses != nil && !slices.ContainsFunc(a.Networks(), func(network netip.Prefix) bool { return network.Contains(address) }) {
			return provider.NotAllowed("spec.addresses: %s is not within the networks that the provider %s allows, %v", address, spec.Provider, a.Addresses)
		}
	}
	if a.Parameters != nil {
		for _, key := range slices.Sorted(maps.Keys(spec.Parameters)) {
			if !a.AllowsParameter(key) {
				return provider.NotAllowed("spec.parameters: %s is not among the keys that the provider %s allows, %v", key, spec.Provider, a.Parameters)
			}
		}
	}
	return nil
}

// AllowsParameter tells whether spec.parameters may have the key.
func (a *Allow) AllowsParameter(key string) bool {
	return a.Parameters == nil || slices.ContainsFunc(a.Parameters, func(pattern string) bool {
		// Replace slashes, because the * of path.Match stops at one and ours must match keys such as example.com/type.
		matched, _ := path.Match(strings.ReplaceAll(pattern, "/", "|"), strings.ReplaceAll(key, "/", "|"))
		return matched
	})
}

// readValuelessKeys reads a key under allow that has no value, as when all its entries are
// commented out, as an empty list. Decoding alone would leave it nil, which allows everything.
func (c *Configuration) readValuelessKeys(document []byte) error {
	var written struct {
		Providers []struct{ Allow map[string]*json.RawMessage }
	}
	if err := json.Unmarshal(document, &written); err != nil {
		return err
	}
	// The lengths differ only in a file that has already failed for a key in the wrong case.
	for i := range min(len(written.Providers), len(c.Providers)) {
		keys, allow := written.Providers[i].Allow, &c.Providers[i].Allow
		for _, key := range slices.Sorted(maps.Keys(keys)) {
			if keys[key] != nil {
				continue
			}
			meaning := "an empty list, which allows nothing; write [] if you mean that, or remove the key to allow everything"
			if key == "nodeSelector" {
				meaning = "true, which allows spec.nodeSelector; write true if you mean that, or false to forbid it"
			} else if err := json.Unmarshal(fmt.Appendf(nil, `{%q: []}`, key), allow); err != nil {
				return err
			}
			c.Warnings = append(c.Warnings, fmt.Errorf("providers[%d].allow.%s has no value, and is read as %s", i, key, meaning))
		}
	}
	return nil
}
