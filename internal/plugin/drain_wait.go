package plugin

import (
	"context"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	pollInterval     = 200 * time.Millisecond
	progressInterval = 5 * time.Second
	pollTimeout      = 5 * time.Second
)

// waitDrained retries when the server fails, because the peer being drained may be the API server
// that this command talks to.
func (e *env) waitDrained(ctx context.Context, name string, among targets) error {
	prefix := ""
	if among.selector != "" {
		prefix = name + ": "
	}
	start := time.Now()
	shown, shownAt := "", start
	err := wait.PollUntilContextCancel(ctx, pollInterval, true, func(ctx context.Context) (bool, error) {
		poll, cancel := context.WithTimeout(ctx, pollTimeout)
		defer cancel()
		peer, err := e.client.PeerEndpoints(e.namespace).Get(poll, name, metav1.GetOptions{})
		progress := "waiting for its connections to end"
		switch {
		case ctx.Err() != nil:
			return false, ctx.Err()
		case isLasting(err):
			return false, err
		case err != nil:
			progress = fmt.Sprintf("retrying: %v", err)
		case !peer.Spec.Drain:
			return false, fmt.Errorf("someone else has lifted the drain of %s", name)
		default:
			drained := meta.FindStatusCondition(peer.Status.Conditions, v1alpha1.ConditionDrained)
			if drained != nil && drained.Status == metav1.ConditionTrue {
				return true, nil
			}
			if drained != nil && drained.Message != "" {
				progress = drained.Message
			}
		}
		if progress != shown || time.Since(shownAt) >= progressInterval {
			shown, shownAt = progress, time.Now()
			printLine(e.errOut, "  %s: %s%s", time.Since(start).Round(time.Second), prefix, progress)
		}
		return false, nil
	})
	if err != nil && ctx.Err() != nil {
		return fmt.Errorf("%s is not drained yet: %w; the drain goes on until \"kubectl peering undrain %s -n %s\"", name, context.Cause(ctx), among, e.namespace)
	}
	if err != nil {
		return err
	}
	printLine(e.out, "peerendpoint/%s drained", name)
	return nil
}

// isLasting tells whether reading an object again would fail in the same way.
func isLasting(err error) bool {
	return apierrors.IsNotFound(err) || apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err)
}
