package plugin

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/cli-runtime/pkg/printers"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	none = "-"
	// leaseReaders bounds the requests in flight.
	leaseReaders = 16
)

func newStatusCommand(connect connector) *cobra.Command {
	var allNamespaces bool
	cmd := &cobra.Command{
		Use:   "status [BINDING]",
		Short: "Show bindings with their backends",
		Long: `Show each binding with its backends: their state and its reason, the seconds
left on each lease, and the mix of versions.`,
		Example:           "  kubectl peering status db\n  kubectl peering status --all-namespaces",
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: completeBindings(connect),
		RunE: func(cmd *cobra.Command, args []string) error {
			var name string
			if len(args) > 0 {
				name = trimKind(args[0], "lbb", "lbbinding", "lbbindings")
			}
			if name != "" && allNamespaces {
				return errors.New("a binding cannot be found by name across all namespaces; use --namespace")
			}
			e, err := connect()
			if err != nil {
				return err
			}
			if allNamespaces {
				e.namespace = metav1.NamespaceAll
			}
			return e.status(cmd.Context(), name)
		},
	}
	cmd.Flags().BoolVarP(&allNamespaces, "all-namespaces", "A", false, "Show the bindings of every namespace.")
	return cmd
}

// trimKind accepts a name as "kubectl get -o name" prints it, or with a short kind.
func trimKind(arg string, kinds ...string) string {
	kind, name, found := strings.Cut(arg, "/")
	if found && name != "" && slices.Contains(kinds, strings.TrimSuffix(kind, "."+v1alpha1.GroupName)) {
		return name
	}
	return arg
}

func (e *env) status(ctx context.Context, name string) error {
	views, err := e.readBindings(ctx, e.namespace, name)
	if err != nil {
		return err
	}
	if len(views) == 0 {
		printLine(e.errOut, "No bindings found in %s namespace.", cmp.Or(e.namespace, "any"))
		return nil
	}
	leases, err := e.readLeases(ctx, views)
	if err != nil {
		printLine(e.errOut, "Warning: the time left on some leases is unknown: %v", err)
	}
	var text bytes.Buffer
	for i, b := range views {
		if i > 0 {
			text.WriteByte('\n')
		}
		b.print(&text, leases)
	}
	_, err = text.WriteTo(e.out)
	return err
}

// secondsLeft has an entry for each peer whose lease could be read.
type secondsLeft map[*v1alpha1.PeerEndpoint]int32

// readLeases returns what it could read, along with the first error.
func (e *env) readLeases(ctx context.Context, views []bindingView) (secondsLeft, error) {
	var (
		group errgroup.Group
		mu    sync.Mutex
		left  = secondsLeft{}
		seen  = map[*v1alpha1.PeerEndpoint]bool{}
	)
	group.SetLimit(leaseReaders)
	for _, b := range views {
		for _, backend := range b.backends {
			peer := backend.peer
			if seen[peer] || !holdsLease(peer) {
				continue
			}
			seen[peer] = true
			group.Go(func() error {
				lease, err := e.client.PeerEndpoints(peer.Namespace).GetLease(ctx, peer.Name, metav1.GetOptions{})
				if apierrors.IsNotFound(err) {
					return nil
				}
				if err != nil {
					return err
				}
				mu.Lock()
				defer mu.Unlock()
				left[peer] = lease.Status.RemainingSeconds
				return nil
			})
		}
	}
	return left, group.Wait()
}

func holdsLease(peer *v1alpha1.PeerEndpoint) bool {
	return peer.Spec.Lease != nil && peer.Status.Lease != nil && peer.Status.Lease.EndTime == nil
}

func (b bindingView) print(text *bytes.Buffer, leases secondsLeft) {
	status := &b.binding.Status
	counts := ptr.Deref(status.Backends, v1alpha1.BackendCounts{})
	printLine(text, "%s/%s", b.binding.Namespace, b.binding.Name)
	printLine(text, "  Provider:  %s", b.binding.Spec.Provider)
	printLine(text, "  Address:   %s", b.addresses())
	printLine(text, "  Backends:  %d/%d ready, %d draining", counts.Ready, counts.Total, counts.Draining)
	if versions := b.versions(); versions != "" {
		printLine(text, "  Versions:  %s", versions)
	}
	for _, c := range status.Conditions {
		trueIsBad := c.Type == v1alpha1.ConditionDegraded || c.Type == v1alpha1.ConditionStalled
		if (c.Status == metav1.ConditionTrue) == trueIsBad {
			printLine(text, "  Problem:   %s=%s (%s) %s", c.Type, c.Status, c.Reason, c.Message)
		}
	}
	for _, skipped := range status.Skipped {
		printLine(text, "  Skipped:   %s (%s) %s", skipped.Name, skipped.Reason, skipped.Message)
	}
	if selector := b.spec().NodeSelector; selector != nil {
		printLine(text, "  Nodes:     %s", strings.Replace(metav1.FormatLabelSelector(selector), "<none>", "all", 1))
	}
	if len(b.backends) == 0 {
		return
	}

	text.WriteByte('\n')
	table := printers.GetNewTabWriter(text)
	row := func(cells ...string) {
		for i, cell := range cells {
			cells[i] = printable(cmp.Or(cell, none))
		}
		_, _ = fmt.Fprintln(table, "  "+strings.Join(cells, "\t")) // to memory
	}
	row("PEER", "ADDRESS", "STATE", "REASON", "LEASE", "WEIGHT", "VERSION")
	for _, backend := range b.backends {
		peer, lease := backend.peer, none
		if seconds, ok := leases[peer]; ok {
			lease = fmt.Sprintf("%ds", seconds)
		} else if holdsLease(peer) {
			lease = "?"
		}
		row(peer.Name, strings.Join(peer.Spec.Addresses, ","), backend.state, backend.reason, lease,
			strconv.Itoa(int(ptr.Deref(peer.Spec.Weight, 1))), peer.Spec.Version)
	}
	_ = table.Flush()
}

func (b bindingView) addresses() string {
	var addresses []string
	for _, ingress := range b.binding.Status.Ingress {
		for _, port := range b.spec().Ports {
			addresses = append(addresses, net.JoinHostPort(cmp.Or(ingress.IP, ingress.Hostname), strconv.Itoa(int(port.Port))))
		}
	}
	return cmp.Or(strings.Join(addresses, ", "), none)
}

// versions counts the backends of each version. It is empty if no peer has spec.version.
func (b bindingView) versions() string {
	counts := map[string]int{}
	for _, backend := range b.backends {
		counts[backend.peer.Spec.Version]++
	}
	if counts[""] == len(b.backends) {
		return ""
	}
	var mix []string
	for _, version := range slices.Sorted(maps.Keys(counts)) {
		mix = append(mix, fmt.Sprintf("%s (%d)", cmp.Or(version, "unknown"), counts[version]))
	}
	return strings.Join(mix, ", ")
}
