package plugin

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/cli-runtime/pkg/printers"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	none    = "-"
	unknown = "?"
)

func (r statusReport) text() []byte {
	var text bytes.Buffer
	for i, b := range r.Bindings {
		if i > 0 {
			text.WriteByte('\n')
		}
		b.printSummary(&text)
		b.printFindings(&text)
		b.printTable(&text)
	}
	if r.Replicas != nil {
		if len(r.Bindings) > 0 {
			text.WriteByte('\n')
		}
		r.Replicas.print(&text)
	}
	return text.Bytes()
}

func (b bindingReport) printSummary(text *bytes.Buffer) {
	printLine(text, "%s/%s", b.Namespace, b.Name)
	printLine(text, "  Provider:  %s", b.Provider)
	if hosts := b.hosts(); hosts != "" {
		printLine(text, "  Hosts:     %s", hosts)
	}
	printLine(text, "  Address:   %s", cmp.Or(strings.Join(b.Addresses, ", "), none))
	b.printPool(text)
	var failing string
	if b.Counts.Failing > 0 {
		failing = fmt.Sprintf(", %d failing", b.Counts.Failing)
	}
	printLine(text, "  Backends:  %d/%d ready, %d draining%s", b.Counts.Ready, b.Counts.Total, b.Counts.Draining, failing)
	if versions := b.versions(); versions != "" {
		printLine(text, "  Versions:  %s", versions)
	}
	for _, c := range b.Conditions {
		trueIsBad := c.Type == v1alpha1.ConditionDegraded || c.Type == v1alpha1.ConditionStalled
		if (c.Status == metav1.ConditionTrue) == trueIsBad {
			printLine(text, "  Problem:   %s=%s (%s) %s", c.Type, c.Status, c.Reason, c.Message)
		}
	}
	for _, skipped := range b.Skipped {
		printLine(text, "  Skipped:   %s (%s) %s", skipped.Name, skipped.Reason, skipped.Message)
	}
	if b.NodeSelector != nil {
		printLine(text, "  Nodes:     %s", strings.Replace(metav1.FormatLabelSelector(b.NodeSelector), "<none>", "all", 1))
	}
}

func (b bindingReport) printPool(text *bytes.Buffer) {
	if b.Pool == nil {
		return
	}
	for _, address := range b.Pool.Addresses {
		// With no announce, the holder is another program's business.
		if len(address.Holders) == 0 && address.Reason == "" {
			continue
		}
		line := address.IP + " by " + cmp.Or(strings.Join(address.Holders, ", "), "no host")
		if address.Reason != "" {
			line += " (" + address.Reason + ")"
		}
		printLine(text, "  Held:      %s", line)
	}
	if b.Pool.Total == math.MaxInt64 {
		printLine(text, "  Pool:      many addresses free")
	} else {
		printLine(text, "  Pool:      %d of %d addresses free", b.Pool.Free, b.Pool.Total)
	}
}

// printFindings prints what the leader's view says that is too long for the table.
func (b bindingReport) printFindings(text *bytes.Buffer) {
	silent := map[string]string{}
	for _, backend := range b.Backends {
		var verdicts []string
		var failure string
		disagree := false
		for _, host := range backend.Hosts {
			if host.Connections == nil && host.Message != "" {
				silent[host.Name] = host.Message
			}
			if host.Check == "" {
				continue
			}
			verdict := fmt.Sprintf("%s on %s", host.Check, host.Name)
			if host.Check == v1alpha1.CheckFailing && host.Message != "" {
				failure = cmp.Or(failure, host.Message)
				verdict += " (" + host.Message + ")"
			}
			verdicts, disagree = append(verdicts, verdict), disagree || host.Check != backend.Check
		}
		switch {
		case disagree:
			printLine(text, "  Disagree:  %s is %s", backend.Name, strings.Join(verdicts, ", "))
		case backend.Check == v1alpha1.CheckFailing:
			printLine(text, "  Failing:   %s: %s", backend.Name, cmp.Or(failure, backend.Message, none))
		}
		if backend.DrainWaitsFor != "" {
			printLine(text, "  Draining:  %s: %s", backend.Name, backend.DrainWaitsFor)
		}
	}
	for _, host := range slices.Sorted(maps.Keys(silent)) {
		printLine(text, "  No report: %s: %s", cmp.Or(host, "the balancer"), silent[host])
	}
}

// printTable puts the columns of the leader's view last, since scripts may count the others.
func (b bindingReport) printTable(text *bytes.Buffer) {
	if len(b.Backends) == 0 {
		return
	}
	text.WriteByte('\n')
	table := printers.GetNewTabWriter(text)
	row := func(cells []string, live ...string) {
		if b.Live {
			cells = append(cells, live...)
		}
		printRow(table, cells...)
	}
	kind := "PEER"
	if b.NodeSelector != nil {
		kind = "NODE"
	}
	row([]string{kind, "ADDRESS", "STATE", "REASON", "LEASE", "WEIGHT", "VERSION"}, "TRAFFIC", "CHECK", "CONNECTIONS")
	for _, r := range b.Backends {
		row([]string{r.Name, strings.Join(r.Addresses, ","), r.State, r.Reason, r.lease(), number(r.Weight), r.Version},
			yesOrNo(r.Traffic), string(r.Check), number(r.Connections))
	}
	_ = table.Flush()
}

func printRow(table io.Writer, cells ...string) {
	for i, cell := range cells {
		cells[i] = printable(cmp.Or(cell, none))
	}
	_, _ = fmt.Fprintln(table, "  "+strings.Join(cells, "\t")) // to memory
}

func (r backendReport) lease() string {
	switch {
	case r.LeaseSeconds != nil:
		return number(r.LeaseSeconds) + "s"
	case r.holdsLease:
		return unknown
	}
	return none
}

func number(n *int32) string {
	if n == nil {
		return none
	}
	return strconv.Itoa(int(*n))
}

func yesOrNo(b *bool) string {
	switch {
	case b == nil:
		return unknown
	case *b:
		return "yes"
	}
	return "no"
}

// hosts lists the balancer hosts, each with the reason if it is not ready.
func (b bindingReport) hosts() string {
	names := make([]string, len(b.Hosts))
	for i, host := range b.Hosts {
		if names[i] = host.Name; !host.Ready {
			names[i] += " (" + cmp.Or(host.Reason, stateNotReady) + ")"
		}
	}
	return strings.Join(names, ", ")
}

// versions counts the selected peers of each version. It is empty if none has spec.version.
func (b bindingReport) versions() string {
	counts := map[string]int{}
	for _, backend := range b.Backends {
		if backend.Weight != nil {
			counts[backend.Version]++
		}
	}
	if len(counts) == 1 && counts[""] > 0 {
		return ""
	}
	var mix []string
	for _, version := range slices.Sorted(maps.Keys(counts)) {
		mix = append(mix, fmt.Sprintf("%s (%d)", cmp.Or(version, "unknown"), counts[version]))
	}
	return strings.Join(mix, ", ")
}
