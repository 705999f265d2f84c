package validation

import (
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/validate/content"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/peer-apiserver/peer-apiserver/internal/bounds"
	"github.com/peer-apiserver/peer-apiserver/internal/cidr"
	"github.com/peer-apiserver/peer-apiserver/internal/portrange"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

// loadBalancerClass is the rule that Kubernetes has for a Service's spec.loadBalancerClass.
var loadBalancerClass = newTextRule(maxNameLength+1+maxLabelLength, content.IsLabelKey)

// ValidateLBProvider checks a provider's metadata and spec.
func ValidateLBProvider(provider *peering.LBProvider) field.ErrorList {
	path := field.NewPath("spec")
	return slices.Concat(
		apivalidation.ValidateObjectMeta(&provider.ObjectMeta, false, apivalidation.NameIsDNSLabel, field.NewPath("metadata")),
		loadBalancerClass(provider.Spec.LoadBalancerClass, path.Child("loadBalancerClass")),
		ValidateProviderAllow(&provider.Spec.Allow, path.Child("allow")),
		each(provider.Spec.Addresses, bounds.PoolEntries, path.Child("addresses"), poolEntry),
		optionalOneOf(provider.Spec.Announce, path.Child("announce"), peering.AnnounceLayer2, peering.AnnounceRouted),
	)
}

// ValidateProviderAllow checks the allow list of an LBProvider, or of a provider in the server's
// file. Its lists may have any length, because the file's may, and its mirror must be storable.
func ValidateProviderAllow(allow *peering.ProviderAllow, path *field.Path) field.ErrorList {
	errs := selector(allow.NamespaceSelector, path.Child("namespaceSelector"))
	invalid := func(list string, index int, value, rule string) {
		errs = append(errs, field.Invalid(path.Child(list).Index(index), fmt.Sprintf("%.256s", value), rule))
	}
	for i, namespace := range allow.Namespaces {
		if len(validation.IsDNS1123Label(namespace)) > 0 {
			invalid("namespaces", i, namespace, "must be the name of a namespace")
		}
	}
	for i, ports := range allow.Ports {
		if _, _, ok := portrange.Parse(ports.String()); !ok {
			invalid("ports", i, ports.String(), "must be a port from 1 to 65535, or a range such as 1024-9999")
		}
	}
	for i, network := range allow.Addresses {
		if _, err := cidr.Parse(network); err != nil {
			invalid("addresses", i, network, "must be a CIDR such as 192.0.2.0/24 or 192.0.2.1/32")
		}
	}
	for i, pattern := range allow.Parameters {
		if pattern == "" || strings.ContainsAny(pattern, `?[]\`) {
			invalid("parameters", i, pattern, "must be a key, in which * stands for any text")
		}
	}
	return errs
}

// ValidateLBProviderStatus checks a provider's status.
func ValidateLBProviderStatus(provider *peering.LBProvider) field.ErrorList {
	status, path := &provider.Status, field.NewPath("status")
	errs := slices.Concat(
		apivalidation.ValidateNonnegativeField(status.ObservedGeneration, path.Child("observedGeneration")),
		conditions(status.Conditions, path.Child("conditions")),
		poolStatus(status.Pool, path.Child("pool")),
	)
	names := sets.New[string]()
	for i, host := range status.Hosts {
		path := path.Child("hosts").Index(i)
		errs = slices.Concat(errs,
			required(printable(maxNameLength), host.Name, path.Child("name")),
			printable(maxNameLength)(host.Address, path.Child("address")),
			newTextRule(bounds.Reason, metavalidation.IsValidConditionReason)(host.Reason, path.Child("reason")),
			utf8Text(host.Message, bounds.Message, path.Child("message")),
		)
		if names.Has(host.Name) {
			errs = append(errs, field.Duplicate(path.Child("name"), host.Name))
		}
		names.Insert(host.Name)
	}
	return errs
}
