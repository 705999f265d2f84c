package plugin

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/sets"
)

// targets are the peers of a drain or undrain: one by name, or all that match a selector.
type targets struct{ name, selector string }

// addTo gives a command its --selector flag and its rule for arguments, which fill in t.
func (t *targets) addTo(cmd *cobra.Command) {
	cmd.Flags().StringVarP(&t.selector, "selector", "l", "", "Take all the peers of the namespace that match this label selector, such as rack=1, in place of NAME.")
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if !cmd.Flags().Changed("selector") {
			if len(args) != 1 {
				return fmt.Errorf("%s takes the name of one peer, not %d; for several, use --selector", cmd.Name(), len(args))
			}
			t.name = peerName(args)
			return nil
		}
		if len(args) > 0 {
			return fmt.Errorf("%s takes a name or --selector, not both", cmd.Name())
		}
		selector, err := labels.Parse(t.selector)
		if err != nil {
			return fmt.Errorf("--selector: %w", err)
		}
		if selector.Empty() {
			return errors.New("--selector is empty, and would match every peer")
		}
		return nil
	}
}

func peerName(args []string) string { return trimKind(args[0], "pep", "peerendpoint", "peerendpoints") }

// String returns the targets as they are given on the command line.
func (t targets) String() string {
	if t.selector == "" {
		return t.name
	}
	// A valid selector has no quotes in it.
	return "-l '" + t.selector + "'"
}

// resolve returns the names of the targets, in order. There is at least one. drained has those that a
// selector found with spec.drain set.
func (e *env) resolve(ctx context.Context, t targets) (names []string, drained sets.Set[string], err error) {
	if t.selector == "" {
		return []string{t.name}, nil, nil
	}
	peers, err := e.client.PeerEndpoints(e.namespace).List(ctx, metav1.ListOptions{LabelSelector: t.selector})
	if err != nil {
		return nil, nil, err
	}
	if len(peers.Items) == 0 {
		return nil, nil, fmt.Errorf("no peer in namespace %s matches %q", e.namespace, t.selector)
	}
	drained = sets.New[string]()
	for i := range peers.Items {
		peer := &peers.Items[i]
		names = append(names, peer.Name)
		if peer.Spec.Drain {
			drained.Insert(peer.Name)
		}
	}
	slices.Sort(names)
	return names, drained, nil
}
