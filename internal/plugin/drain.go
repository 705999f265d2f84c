package plugin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

type drainOptions struct {
	force, wait bool
	timeout     time.Duration
}

func newDrainCommand(connect connector) *cobra.Command {
	var (
		options drainOptions
		peers   targets
	)
	cmd := &cobra.Command{
		Use:   "drain (NAME | -l SELECTOR)",
		Short: "Take peers out of their balancers, and wait for their connections to end",
		Long: `Set spec.drain on a peer, and wait until it is Drained: every balancer has stopped
sending to it, and its connections have ended or reached the binding's
drainTimeoutSeconds. The peer stays out, across its own restarts, until undrain.

If the peers together are the last that get a binding's traffic, none is drained.

A balancer host is a peer in the namespace peer-system. Its drain waits until other
hosts serve its bindings, and the connections through it have ended.`,
		Example:           "  kubectl peering drain db-1 && ssh db-1 reboot\n  kubectl peering drain -l rack=1\n  kubectl peering drain lb-1 -n peer-system",
		ValidArgsFunction: completePeers(connect, false),
		RunE: func(cmd *cobra.Command, _ []string) error {
			if options.timeout < 0 {
				return errors.New("--timeout must not be negative")
			}
			e, err := connect()
			if err != nil {
				return err
			}
			return e.drain(cmd.Context(), peers, options)
		},
	}
	peers.addTo(cmd)
	cmd.Flags().BoolVar(&options.force, "force", false, "Drain the peers even if they are the last ready backends of a binding.")
	cmd.Flags().BoolVar(&options.wait, "wait", true, "Wait until the peers are Drained.")
	cmd.Flags().DurationVar(&options.timeout, "timeout", 0, "How long to wait; 0 is for ever. The drain itself goes on.")
	return cmd
}

func newUndrainCommand(connect connector) *cobra.Command {
	var peers targets
	cmd := &cobra.Command{
		Use:               "undrain (NAME | -l SELECTOR)",
		Short:             "Let drained peers take connections again",
		ValidArgsFunction: completePeers(connect, true),
		RunE: func(cmd *cobra.Command, _ []string) error {
			e, err := connect()
			if err != nil {
				return err
			}
			return e.undrain(cmd.Context(), peers)
		},
	}
	peers.addTo(cmd)
	return cmd
}

func (e *env) setDrain(ctx context.Context, name string, drain bool) (*v1alpha1.PeerEndpoint, error) {
	// Undrain with null and not false, so that our field manager owns the field only during the
	// drain.
	patch := `{"spec":{"drain":null}}`
	if drain {
		patch = `{"spec":{"drain":true}}`
	}
	peer, err := e.client.PeerEndpoints(e.namespace).Patch(ctx, name, types.MergePatchType, []byte(patch),
		metav1.PatchOptions{FieldManager: fieldManager})
	return peer, e.hintAtHost(ctx, name, err)
}

// undrain goes on after a failure, since every peer that comes back helps.
func (e *env) undrain(ctx context.Context, peers targets) error {
	names, _, err := e.resolve(ctx, peers)
	if err != nil {
		return err
	}
	var failures []error
	for _, name := range names {
		peer, err := e.setDrain(ctx, name, false)
		if err != nil {
			failures = append(failures, nameIfSeveral(names, name, err))
			continue
		}
		printLine(e.out, "peerendpoint/%s undrained", name)
		if ready := meta.FindStatusCondition(peer.Status.Conditions, v1alpha1.ConditionReady); ready != nil && ready.Status != metav1.ConditionTrue {
			printLine(e.errOut, "Warning: %s is still not Ready (%s): %s", name, ready.Reason, ready.Message)
		}
	}
	return errors.Join(failures...)
}

func nameIfSeveral(names []string, name string, err error) error {
	if len(names) == 1 {
		return err
	}
	return fmt.Errorf("%s: %w", name, err)
}

func (e *env) drain(ctx context.Context, peers targets, options drainOptions) error {
	names, drainedBefore, err := e.resolve(ctx, peers)
	if err != nil {
		return err
	}
	var checked []bindingView
	if !options.force {
		if checked, err = e.checkNotLast(ctx, names); err != nil {
			return err
		}
	}
	// The rest of the set still starts after a failure: the guard has passed all of it.
	var draining []string
	var failures []error
	for _, name := range names {
		if _, err := e.setDrain(ctx, name, true); err != nil {
			failures = append(failures, nameIfSeveral(names, name, err))
		} else {
			draining = append(draining, name)
		}
	}
	if err := e.undoIfLast(ctx, checked, slices.DeleteFunc(slices.Clone(draining), drainedBefore.Has)); err != nil {
		return errors.Join(append(failures, err)...)
	}
	for _, name := range draining {
		printLine(e.out, "peerendpoint/%s draining", name)
	}
	if len(failures) > 0 || !options.wait {
		return errors.Join(failures...)
	}

	if options.timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, options.timeout, fmt.Errorf("timed out after %s", options.timeout))
		defer cancel()
	}
	// The drains run side by side, so waiting for each in turn takes no longer.
	for _, name := range names {
		if err := e.waitDrained(ctx, name, peers); err != nil {
			return err
		}
	}
	return nil
}
