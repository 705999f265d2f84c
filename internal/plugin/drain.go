package plugin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	pollInterval     = 200 * time.Millisecond
	progressInterval = 5 * time.Second
	pollTimeout      = 5 * time.Second
)

type drainOptions struct {
	force, wait bool
	timeout     time.Duration
}

func newDrainCommand(connect connector) *cobra.Command {
	var options drainOptions
	cmd := &cobra.Command{
		Use:   "drain NAME",
		Short: "Take a peer out of its balancers, and wait for its connections to end",
		Long: `Set spec.drain on a peer, and wait until it is Drained: every balancer has stopped
sending to it, and its connections have ended or reached the binding's
drainTimeoutSeconds. The peer stays out, across its own restarts, until undrain.`,
		Example:           "  kubectl peering drain db-1 && ssh db-1 reboot",
		Args:              onePeer,
		ValidArgsFunction: completePeers(connect, false),
		RunE: func(cmd *cobra.Command, args []string) error {
			if options.timeout < 0 {
				return errors.New("--timeout must not be negative")
			}
			e, err := connect()
			if err != nil {
				return err
			}
			return e.drain(cmd.Context(), peerName(args), options)
		},
	}
	cmd.Flags().BoolVar(&options.force, "force", false, "Drain the peer even if it is the last ready backend of a binding.")
	cmd.Flags().BoolVar(&options.wait, "wait", true, "Wait until the peer is Drained.")
	cmd.Flags().DurationVar(&options.timeout, "timeout", 0, "How long to wait; 0 is for ever. The drain itself goes on.")
	return cmd
}

func newUndrainCommand(connect connector) *cobra.Command {
	return &cobra.Command{
		Use:               "undrain NAME",
		Short:             "Let a drained peer take connections again",
		Args:              onePeer,
		ValidArgsFunction: completePeers(connect, true),
		RunE: func(cmd *cobra.Command, args []string) error {
			e, err := connect()
			if err != nil {
				return err
			}
			return e.undrain(cmd.Context(), peerName(args))
		},
	}
}

func onePeer(cmd *cobra.Command, args []string) error {
	if len(args) != 1 {
		return fmt.Errorf("%s takes the name of one peer, not %d", cmd.Name(), len(args))
	}
	return nil
}

func peerName(args []string) string { return trimKind(args[0], "pep", "peerendpoint", "peerendpoints") }

func (e *env) setDrain(ctx context.Context, name string, drain bool) (*v1alpha1.PeerEndpoint, error) {
	// Undrain with null and not false, so that our field manager owns the field only during the
	// drain.
	patch := `{"spec":{"drain":null}}`
	if drain {
		patch = `{"spec":{"drain":true}}`
	}
	return e.client.PeerEndpoints(e.namespace).Patch(ctx, name, types.MergePatchType, []byte(patch),
		metav1.PatchOptions{FieldManager: "kubectl-peering"})
}

func (e *env) undrain(ctx context.Context, name string) error {
	peer, err := e.setDrain(ctx, name, false)
	if err != nil {
		return err
	}
	printLine(e.out, "peerendpoint/%s undrained", name)
	if ready := meta.FindStatusCondition(peer.Status.Conditions, v1alpha1.ConditionReady); ready != nil && ready.Status != metav1.ConditionTrue {
		printLine(e.errOut, "Warning: %s is still not Ready (%s): %s", name, ready.Reason, ready.Message)
	}
	return nil
}

func (e *env) drain(ctx context.Context, name string, options drainOptions) error {
	var err error
	if options.force {
		_, err = e.setDrain(ctx, name, true)
	} else {
		err = e.drainUnlessLast(ctx, name)
	}
	if err != nil {
		return err
	}
	printLine(e.out, "peerendpoint/%s draining", name)
	if !options.wait {
		return nil
	}
	if options.timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, options.timeout, fmt.Errorf("timed out after %s", options.timeout))
		defer cancel()
	}
	return e.waitDrained(ctx, name)
}

func (e *env) drainUnlessLast(ctx context.Context, name string) error {
	before, err := e.readBindings(ctx, e.namespace, "")
	if err != nil {
		return fmt.Errorf("cannot tell whether %s is a last ready backend (--force skips this check): %w", name, err)
	}
	if last := bindingNames(before, func(b bindingView) bool { return b.isLastServing(name) }); len(last) > 0 {
		return fmt.Errorf("%s is the last ready backend of %s; use --force to drain it anyway", name, strings.Join(last, ", "))
	}
	if _, err := e.setDrain(ctx, name, true); err != nil {
		return err
	}

	// Two concurrent drains can each pass the check above by counting the other's peer. No write is
	// atomic across two objects, so check again, and undo the drain if no backend is left.
	served := bindingNames(before, func(b bindingView) bool { return slices.Contains(b.serving(), name) })
	after, err := e.readBindings(ctx, e.namespace, "")
	if err != nil {
		printLine(e.errOut, "Warning: cannot confirm that other backends are still ready: %v", err)
		return nil
	}
	emptied := bindingNames(after, func(b bindingView) bool {
		return slices.Contains(served, bindingName(b)) && len(b.serving()) == 0
	})
	if len(emptied) == 0 {
		return nil
	}
	problem := fmt.Sprintf("the other backends of %s left at the same moment", strings.Join(emptied, ", "))
	if _, err := e.setDrain(ctx, name, false); err != nil {
		return fmt.Errorf("%s, and the drain of %s could not be undone: %w", problem, name, err)
	}
	return fmt.Errorf("%s, so the drain of %s was undone; use --force to drain it anyway", problem, name)
}

func bindingName(b bindingView) string { return "lbbinding/" + b.binding.Name }

func bindingNames(views []bindingView, match func(bindingView) bool) []string {
	var names []string
	for _, b := range views {
		if b.binding.DeletionTimestamp == nil && match(b) {
			names = append(names, bindingName(b))
		}
	}
	return names
}

// waitDrained retries when the server fails, because the peer being drained may be the API server
// that this command talks to.
func (e *env) waitDrained(ctx context.Context, name string) error {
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
		case apierrors.IsNotFound(err), apierrors.IsForbidden(err), apierrors.IsUnauthorized(err):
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
			printLine(e.errOut, "  %s: %s", time.Since(start).Round(time.Second), progress)
		}
		return false, nil
	})
	if err != nil && ctx.Err() != nil {
		return fmt.Errorf("%s is not drained yet: %w; the drain goes on until \"kubectl peering undrain %s\"", name, context.Cause(ctx), name)
	}
	if err != nil {
		return err
	}
	printLine(e.out, "peerendpoint/%s drained", name)
	return nil
}
