package targets

import (
	"fmt"
	"maps"
	"net/url"
	"slices"

	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"
)

const (
	portParameter = "port"
	// timeoutParameter is added by client-go, and acted on by the handler chain.
	timeoutParameter = "timeout"
)

// parsePort returns the port that a query asks for, or nil if it asks for none. It refuses unknown
// parameters, because ignoring a misspelt one would aim Prometheus at the binding's traffic ports.
func parsePort(rawQuery string) (*intstr.IntOrString, error) {
	query, err := url.ParseQuery(rawQuery)
	if err != nil {
		return nil, fmt.Errorf("the query is malformed: %w", err)
	}
	for _, key := range slices.Sorted(maps.Keys(query)) {
		if key != portParameter && key != timeoutParameter {
			return nil, fmt.Errorf("unknown parameter %.64q; to choose a port, use %s=NAME or %[2]s=NUMBER", key, portParameter)
		}
	}
	values := query[portParameter]
	if len(values) == 0 {
		return nil, nil
	}
	if len(values) > 1 {
		return nil, fmt.Errorf("the parameter %s is given %d times; use one URL for each port", portParameter, len(values))
	}
	port := intstr.Parse(values[0])
	problems := validation.IsValidPortName(port.StrVal)
	if port.Type == intstr.Int {
		problems = validation.IsValidPortNum(port.IntValue())
	}
	if len(problems) > 0 {
		return nil, fmt.Errorf("the parameter %s is %.64q, but must be a number from 1 to 65535, or the name of a peer's port: at most 15 lower-case letters, digits and hyphens",
			portParameter, values[0])
	}
	return &port, nil
}
