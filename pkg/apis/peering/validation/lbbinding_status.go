package validation

import (
	"slices"

	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/peer-apiserver/peer-apiserver/internal/bounds"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

// ValidateLBBindingStatusUpdate checks a change to a binding's status. The second argument is the
// stored binding. No rule uses it: it lets a stricter rule accept a value that is already stored.
func ValidateLBBindingStatusUpdate(binding, _ *peering.LBBinding) field.ErrorList {
	status, path := &binding.Status, field.NewPath("status")
	errs := slices.Concat(
		apivalidation.ValidateNonnegativeField(status.ObservedGeneration, path.Child("observedGeneration")),
		anyText(bounds.LoadBalancerID)(status.LoadBalancerID, path.Child("loadBalancerID")),
		each(status.Ingress, bounds.Ingress, path.Child("ingress"), ingress),
		each(status.Skipped, bounds.Skipped, path.Child("skipped"), skippedBackend),
		conditions(status.Conditions, path.Child("conditions")),
		each(status.Addresses, bounds.Ingress, path.Child("addresses"), anyIP),
	)
	if status.AppliedSpec != nil {
		errs = append(errs, bindingSpec(status.AppliedSpec, path.Child("appliedSpec"))...)
	}
	if counts, path := status.Backends, path.Child("backends"); counts != nil {
		errs = slices.Concat(errs,
			apivalidation.ValidateNonnegativeField(int64(counts.Total), path.Child("total")),
			apivalidation.ValidateNonnegativeField(int64(counts.Ready), path.Child("ready")),
			apivalidation.ValidateNonnegativeField(int64(counts.Draining), path.Child("draining")),
			apivalidation.ValidateNonnegativeField(int64(counts.Failing), path.Child("failing")),
		)
	}
	return errs
}

// ingress accepts any printable hostname. Refusing one that a cloud reports would only hide the
// balancer's address.
func ingress(in peering.Ingress, path *field.Path) field.ErrorList {
	errs := slices.Concat(
		printable(maxNameLength)(in.Hostname, path.Child("hostname")),
		optionalOneOf(in.IPMode, path.Child("ipMode"), peering.IPModeVIP, peering.IPModeProxy),
		each(in.Ports, maxBindingPorts, path.Child("ports"), ingressPort),
	)
	if in.IP != "" {
		errs = append(errs, anyIP(in.IP, path.Child("ip"))...)
	}
	return errs
}

func ingressPort(port peering.IngressPort, path *field.Path) field.ErrorList {
	return slices.Concat(
		portNumber(port.Port, path.Child("port")),
		protocol(port.Protocol, path.Child("protocol")),
		anyText(316)(port.Error, path.Child("error")),
	)
}

func skippedBackend(skipped peering.SkippedBackend, path *field.Path) field.ErrorList {
	return slices.Concat(
		required(printable(maxNameLength), skipped.Name, path.Child("name")),
		required(newTextRule(bounds.Reason, metavalidation.IsValidConditionReason), skipped.Reason, path.Child("reason")),
		anyText(bounds.Message)(skipped.Message, path.Child("message")),
	)
}
