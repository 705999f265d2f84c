package remote

import (
	"testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func TestAHostWithoutStandbysUsesThemOnlyWhenNoOtherBackendIsReady(t *testing.T) {
	for state, want := range map[provider.BackendState]int32{provider.BackendReady: 0, provider.BackendDraining: 5} {
		given := []provider.Backend{{Name: "a", State: state, Weight: 1}, {Name: "b", State: provider.BackendReady, Weight: 5, Standby: true}}
		if got := withoutIdleStandbys(given); got[0].Weight != 1 || got[1].Weight != want || got[1].Standby {
			t.Errorf("beside a %s backend, got %+v, want a plain backend of weight %d", state, got, want)
		}
		if given[1].Weight != 5 || !given[1].Standby {
			t.Error("the other hosts' backends were changed")
		}
	}
}
