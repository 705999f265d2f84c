package remote

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

type failure struct {
	host string
	err  error
}

// failures is an error that names each host that failed.
type failures []failure

func (f failures) Error() string {
	parts := make([]string, len(f))
	for i, one := range f {
		parts[i] = fmt.Sprintf("host %s: %v", one.host, one.err)
	}
	return strings.Join(parts, "; ")
}

// Is matches errors.ErrUnsupported if no host implements the call.
func (f failures) Is(target error) bool {
	return errors.Is(target, errors.ErrUnsupported) && !slices.ContainsFunc(f, func(one failure) bool { return !errors.Is(one.err, target) })
}

// combined returns the error for a call that failed on every host. It is a RetryError if any
// host asked for a retry, or else a RefusedError if any host refused, or else f itself.
func (f failures) combined() error {
	for _, one := range f {
		if retry, ok := errors.AsType[*provider.RetryError](one.err); ok {
			return &provider.RetryError{After: retry.After, Message: f.Error()}
		}
	}
	for _, one := range f {
		if refused, ok := errors.AsType[*provider.RefusedError](one.err); ok {
			return &provider.RefusedError{Reason: refused.Reason, Message: f.Error()}
		}
	}
	return f
}

// hostResult is one host's latest result for a balancer.
type hostResult struct {
	result
	host    string
	drained bool
}

func (r hostResult) serves() bool { return r.err == nil && len(r.status.Ingress) > 0 }

// mergeResults makes a balancer's status. A slow host contributes its previous result, so slowness alone
// does not change it. Drained hosts are left out, unless needsDrained: then no other host serves the balancer.
func mergeResults(results []hostResult) (status provider.Status, needsDrained bool) {
	needsDrained = !slices.ContainsFunc(results, func(r hostResult) bool { return !r.drained && r.serves() })
	var degraded failures
	for _, r := range results {
		if r.drained && (!needsDrained || r.err != nil) {
			continue
		}
		mergeStatus(&status, r.status)
		if r.err != nil {
			degraded = append(degraded, failure{r.host, r.err})
		} else if r.status.Degraded != "" {
			degraded = append(degraded, failure{r.host, errors.New(r.status.Degraded)})
		}
	}
	status.Degraded = degraded.Error()
	return status, needsDrained
}

// mergeStatus adds one host's status to the combined status. It leaves Degraded to the caller.
func mergeStatus(into *provider.Status, from provider.Status) {
	into.Name = cmp.Or(into.Name, from.Name)
	for _, ingress := range from.Ingress {
		i := slices.IndexFunc(into.Ingress, func(other v1alpha1.Ingress) bool {
			return other.IP == ingress.IP && other.Hostname == ingress.Hostname && slices.Equal(other.Ports, ingress.Ports)
		})
		if i < 0 {
			into.Ingress = append(into.Ingress, ingress)
		} else if into.Ingress[i].IPMode == "" {
			// During an upgrade, only some of the hosts of a floating address report its mode.
			into.Ingress[i].IPMode = ingress.IPMode
		}
	}
	known := make(map[string]bool, len(into.Skipped))
	for _, skipped := range into.Skipped {
		known[skipped.Name] = true
	}
	for _, skipped := range from.Skipped {
		if !known[skipped.Name] {
			into.Skipped = append(into.Skipped, skipped)
		}
	}
}
