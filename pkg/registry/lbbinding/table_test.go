package lbbinding

import (
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

func TestTheReasonComesLastAndMovesNoColumn(t *testing.T) {
	degraded := metav1.Condition{Type: "Degraded", Status: metav1.ConditionTrue, Reason: "HostsDisagree"}
	ready := metav1.Condition{Type: "Ready", Status: metav1.ConditionTrue, Reason: "Ready"}
	for want, conditions := range map[string][]metav1.Condition{
		"<none>":        nil,
		"Ready":         {ready},
		"HostsDisagree": {ready, degraded},
		"ChecksFailing": {{Type: "Ready", Status: metav1.ConditionFalse, Reason: "ChecksFailing"}, degraded},
	} {
		table, err := columns.ConvertToTable(t.Context(), &peering.LBBinding{Status: peering.LBBindingStatus{Conditions: conditions}}, nil)
		if err != nil {
			t.Fatal(err)
		}
		var names []string
		for _, column := range table.ColumnDefinitions {
			names = append(names, column.Name+strings.Repeat("*", int(column.Priority)))
		}
		if got := strings.Join(names, " "); got != "Name Provider Address Backends Ready Age Reason Degraded* Ports* Selector* ID*" {
			t.Fatalf("the columns are %s", got)
		}
		if got := table.Rows[0].Cells[slices.Index(names, "Reason")]; got != want {
			t.Errorf("the reason is %v, want %s", got, want)
		}
	}
}
