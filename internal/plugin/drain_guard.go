package plugin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
)

// verdictTimeout is how long the guard waits for the balancer to let in a peer that has just turned
// Ready, so that "undrain a && drain b" works.
const verdictTimeout = 5 * time.Second

// checkNotLast fails if draining all the peers would leave a binding without a backend, or if it
// cannot tell. It returns the bindings that select any of them.
func (e *env) checkNotLast(ctx context.Context, names []string) ([]bindingView, error) {
	targets := sets.New(names...)
	for deadline := time.Now().Add(verdictTimeout); ; time.Sleep(pollInterval) {
		views, err := e.readSelecting(ctx, targets)
		if err != nil {
			subject := names[0] + " is a last ready backend"
			if len(names) > 1 {
				subject = "these peers are a binding's last ready backends"
			}
			return nil, fmt.Errorf("cannot tell whether %s (--force skips this check): %w", subject, err)
		}
		last, mayChange := sets.New[string](), true
		var emptied []string
		var nonePasses error
		for _, b := range views {
			if names := b.lastBackends(targets, b); len(names) > 0 {
				last.Insert(names...)
				emptied = append(emptied, bindingName(b))
			} else if names := b.mayBeNeeded(targets); len(names) > 0 {
				nonePasses = fmt.Errorf("no backend of %s passes its health check, so it may need %s; %s",
					bindingName(b), strings.Join(names, ", "), forceHint(len(names)))
			} else {
				continue
			}
			mayChange = mayChange && slices.ContainsFunc(b.backends, b.awaitsVerdict)
		}
		switch {
		case len(emptied) == 0 && nonePasses == nil:
			e.warnOfUnseenChecks(views)
			return views, nil
		case mayChange && time.Now().Before(deadline):
		case len(emptied) == 0:
			return nil, nonePasses
		case len(last) == 1:
			return nil, fmt.Errorf("%s is the last ready backend of %s; %s", sets.List(last)[0], strings.Join(emptied, ", "), forceHint(1))
		default:
			return nil, fmt.Errorf("%s are the last ready backends of %s; %s",
				strings.Join(sets.List(last), ", "), strings.Join(emptied, ", "), forceHint(len(last)))
		}
	}
}

// readSelecting reads the bindings that select any of the targets, with the leader's view of each.
func (e *env) readSelecting(ctx context.Context, targets sets.Set[string]) ([]bindingView, error) {
	views, err := e.readBindings(ctx, e.namespace, "")
	if err != nil {
		return nil, err
	}
	views = slices.DeleteFunc(views, func(b bindingView) bool {
		return b.binding.DeletionTimestamp != nil || !slices.ContainsFunc(b.backends, func(b backend) bool { return targets.Has(b.peer.Name) })
	})
	readLive(ctx, views, e.getLive)
	if err := e.rereadConditions(ctx, views); err != nil {
		return nil, err
	}
	for _, b := range views {
		if b.liveErr != nil {
			return nil, fmt.Errorf("%s: %w", bindingName(b), b.liveErr)
		}
		if why := b.whyVerdictsAreLost(); why != "" {
			return nil, fmt.Errorf("the balancer of %s does not report its health check: %s", bindingName(b), why)
		}
	}
	return views, nil
}

// rereadConditions makes the conditions as new as a live view that has no verdicts. Otherwise a host that
// was lost between the two readings would look like a healthy one that never reports.
func (e *env) rereadConditions(ctx context.Context, views []bindingView) error {
	if !slices.ContainsFunc(views, func(b bindingView) bool { return b.live != nil && b.lacksVerdicts() }) {
		return nil
	}
	list, err := e.client.LBBindings(e.namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	conditions := map[string][]metav1.Condition{}
	for _, binding := range list.Items {
		conditions[binding.Name] = binding.Status.Conditions
	}
	for _, b := range views {
		b.binding.Status.Conditions = conditions[b.binding.Name]
	}
	return nil
}

func (e *env) warnOfUnseenChecks(views []bindingView) {
	for _, b := range views {
		if b.lacksVerdicts() {
			printLine(e.errOut, "Warning: nothing shows which backends of %s pass its health check, so every Ready peer counts", bindingName(b))
		}
	}
}

// undoIfLast checks again once the drains have begun, and undoes them if no backend is left. Two
// concurrent drains can each pass checkNotLast by counting the other's peer, and no write is
// atomic across two objects.
func (e *env) undoIfLast(ctx context.Context, before []bindingView, begun []string) error {
	if len(before) == 0 || len(begun) == 0 {
		return nil
	}
	after, err := e.readBindings(ctx, e.namespace, "")
	if err != nil {
		printLine(e.errOut, "Warning: cannot confirm that other backends are still ready: %v", err)
		return nil
	}
	byName := map[string]bindingView{}
	for _, b := range after {
		byName[b.binding.Name] = b
	}
	targets := sets.New(begun...)
	var emptied []string
	for _, b := range before {
		if now, ok := byName[b.binding.Name]; ok && len(b.lastBackends(targets, now)) > 0 {
			emptied = append(emptied, bindingName(b))
		}
	}
	if len(emptied) == 0 {
		return nil
	}
	problem := fmt.Sprintf("the other backends of %s left at the same moment", strings.Join(emptied, ", "))
	var failures []error
	for _, name := range begun {
		if _, err := e.setDrain(ctx, name, false); err != nil {
			failures = append(failures, fmt.Errorf("%s, and the drain of %s could not be undone: %w", problem, name, err))
		}
	}
	if len(failures) > 0 {
		return errors.Join(failures...)
	}
	return fmt.Errorf("%s, so the drain of %s was undone; %s", problem, strings.Join(begun, ", "), forceHint(len(begun)))
}

func forceHint(peers int) string {
	if peers == 1 {
		return "use --force to drain it anyway"
	}
	return "use --force to drain them anyway"
}

func bindingName(b bindingView) string { return "lbbinding/" + b.binding.Name }
