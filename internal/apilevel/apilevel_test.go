package apilevel

import (
	"testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

func TestOnlyTheHoldersOwnAnnotationCounts(t *testing.T) {
	for _, test := range []struct {
		annotation, holder string
		want               Level
	}{
		{"2/a", "a", 2},
		{"7/a", "a", 7},
		{"2/", "", 2},
		{"2/a", "b", First},
		{"2/", "a", First},
		{"2/a", "", First},
		{"", "", First},
		{"2", "", First},
		{"two/a", "a", First},
		{"0/a", "a", First},
		{"99999999999999999999/a", "a", First},
	} {
		if got := Of(map[string]string{Annotation: test.annotation}, test.holder); got != test.want {
			t.Errorf("%q under the holder %q is level %d, want %d", test.annotation, test.holder, got, test.want)
		}
	}
}

func FuzzAMarkHoldsForItsHolderAlone(f *testing.F) {
	f.Add("a", "b")
	f.Add("a/b", "a")
	f.Add("", "2/")
	f.Fuzz(func(t *testing.T, holder, other string) {
		replica := &peering.PeerEndpoint{Status: peering.PeerEndpointStatus{Lease: &peering.LeaseRecord{Holder: holder}}}
		Mark(replica)
		if got := Of(replica.Annotations, holder); got != Current {
			t.Errorf("%q is at level %d", holder, got)
		}
		if got := Of(replica.Annotations, other); other != holder && got != First {
			t.Errorf("the mark of %q gives %q level %d", holder, other, got)
		}
	})
}
