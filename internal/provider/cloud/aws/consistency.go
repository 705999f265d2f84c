//go:build !providerless

package aws

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/cloud"
)

// AWS is eventually consistent: just after a change, a read may still return the old state. So
// the guard acts on a difference only once it has lasted for consistencyTimeout.
const (
	consistencyTimeout  = 5 * time.Second
	consistencyInterval = time.Second
)

// pollUntilConsistent repeats try until it is done, it fails, or consistencyTimeout has
// passed. The timeout is not an error: the caller goes on with what it read last.
func pollUntilConsistent(ctx context.Context, try func() (done bool, err error)) error {
	deadline := time.Now().Add(consistencyTimeout)
	return wait.Backoff{Duration: consistencyInterval}.DelayFunc().Until(ctx, true, true, func(context.Context) (bool, error) {
		// Check the time before the request, because a slow reply may describe the state when it was sent.
		last := time.Now().After(deadline)
		done, err := try()
		return done || last, err
	})
}

// expectedTargets returns the instances that should appear as targets after the call. It
// leaves out those already reported as unused. Otherwise one untagged instance would make
// every call wait for the whole timeout.
func expectedTargets(call cloud.Call) sets.Set[string] {
	wasUnused := func(node *corev1.Node) bool { return call.PreviouslyUnused[node.Spec.ProviderID] != "" }
	return instanceIDs(slices.DeleteFunc(slices.Clone(call.Nodes), wasUnused))
}
