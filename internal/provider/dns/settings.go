package dns

import (
	"maps"
	"slices"
	"strings"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/convert"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// parameterPublishNotReady is the only key of a binding's spec.parameters. The service provider has it too.
const parameterPublishNotReady = "publishNotReadyAddresses"

// settings are a binding's parameters, parsed.
type settings struct {
	publishNotReady bool
}

// parseSettings also refuses whatever else in the spec DNS cannot honour.
func parseSettings(spec provider.Spec) (settings, error) {
	if err := checkSupported(spec); err != nil {
		return settings{}, err
	}
	var s settings
	// Sort the keys, so that a spec with two mistakes always gets the same message.
	for _, key := range slices.Sorted(maps.Keys(spec.Parameters)) {
		switch value := spec.Parameters[key]; {
		case key != parameterPublishNotReady:
			return settings{}, provider.Unsupported("parameters: the dns provider does not know %q; it has only %s", key, parameterPublishNotReady)
		case strings.EqualFold(value, "true"):
			s.publishNotReady = true
		case !strings.EqualFold(value, "false"):
			return settings{}, provider.Unsupported(`parameters: %s is %.64q, but must be "true" or "false"`, key, value)
		}
	}
	return s, nil
}

func checkSupported(spec provider.Spec) error {
	if spec.Service != nil {
		return provider.Unsupported("service: the dns provider gives no external address, so it cannot serve a Service of type LoadBalancer")
	}
	unsupported := convert.TrafficSettings(&spec)
	if len(spec.Addresses) > 0 {
		unsupported = append(unsupported, "addresses")
	}
	if spec.SessionAffinity == v1alpha1.SessionAffinityClientIP {
		unsupported = append(unsupported, "sessionAffinity")
	}
	if len(unsupported) > 0 {
		return provider.Unsupported("%s: the dns provider publishes addresses and carries no traffic; remove this or use another provider", strings.Join(unsupported, ", "))
	}
	for _, listener := range spec.Listeners {
		if len(listener.Name) >= maxLabelLength {
			return provider.Unsupported("ports: the name %s is too long for an SRV record, which leaves it %d characters", listener.Name, maxLabelLength-1)
		}
	}
	return nil
}
