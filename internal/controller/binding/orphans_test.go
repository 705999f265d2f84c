package binding

import (
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func TestOnlyBalancersOfOtherOwnersAreStray(t *testing.T) {
	own, moved, unbound := provider.Ref{ID: "own"}, provider.Ref{ID: "moved"}, provider.Ref{ID: "unbound"}
	listed := map[string][]provider.Ref{"lb1": {own, moved, unbound}, "lb2": {own, moved, {ID: "bootstrap-0f"}}}
	want := map[stray][]provider.Ref{{"lb1", "other"}: {moved}, {"lb2", "other"}: {moved}, {"lb1", unconfigured}: {unbound}}
	if diff := cmp.Diff(want, strayBalancers("edge", listed, map[string]string{"own": "edge", "moved": "other"})); diff != "" {
		t.Error(diff)
	}
}
