package config

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"path"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/peer-apiserver/peer-apiserver/internal/cidr"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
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
}

// PortRange is a port, or two joined by a hyphen.
type PortRange string

// UnmarshalJSON also takes a bare number, which is how YAML reads a lone port.
func (r *PortRange) UnmarshalJSON(data []byte) error {
	*r = PortRange(strings.Trim(string(data), `"`))
	return nil
}

func (r PortRange) bounds() (low, high int32, ok bool) {
	first, last, isRange := strings.Cut(string(r), "-")
	if !isRange {
		last = first
	}
	from, fromErr := strconv.ParseUint(strings.TrimSpace(first), 10, 16)
	to, toErr := strconv.ParseUint(strings.TrimSpace(last), 10, 16)
	return int32(from), int32(to), fromErr == nil && toErr == nil && 0 < from && from <= to
}

// Validate returns all that is wrong with the allow list.
func (a *Allow) Validate(at *field.Path) field.ErrorList {
	var errs field.ErrorList
	for i, namespace := range a.Namespaces {
		if len(validation.IsDNS1123Label(namespace)) > 0 {
			errs = append(errs, field.Invalid(at.Child("namespaces").Index(i), namespace, "must be the name of a namespace"))
		}
	}
	for i, ports := range a.Ports {
		if _, _, ok := ports.bounds(); !ok {
			errs = append(errs, field.Invalid(at.Child("ports").Index(i), string(ports), "must be a port from 1 to 65535, or a range such as 1024-9999"))
		}
	}
	for i, network := range a.Addresses {
		if _, err := cidr.Parse(network); err != nil {
			errs = append(errs, field.Invalid(at.Child("addresses").Index(i), network, "must be a CIDR such as 192.0.2.0/24 or 192.0.2.1/32"))
		}
	}
	for i, pattern := range a.Parameters {
		if pattern == "" || strings.ContainsAny(pattern, `?[]\`) {
			errs = append(errs, field.Invalid(at.Child("parameters").Index(i), pattern, "must be a key, in which * stands for any text"))
		}
	}
	return errs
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

// Check refuses a spec that the allow list does not permit in the namespace.
func (a *Allow) Check(namespace string, spec *v1alpha1.LBBindingSpec) error {
	if a.Namespaces != nil && !slices.Contains(a.Namespaces, namespace) {
		return provider.NotAllowed("spec.provider: %s may not be used from the namespace %s", spec.Provider, namespace)
	}
	if a.NodeSelector != nil && !*a.NodeSelector && spec.NodeSelector != nil {
		return provider.NotAllowed("spec.nodeSelector: the provider %s allows only peerSelector", spec.Provider)
	}
	for _, port := range spec.Ports {
		if a.Ports != nil && !slices.ContainsFunc(a.Ports, func(r PortRange) bool {
			low, high, ok := r.bounds()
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
