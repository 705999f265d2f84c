package heartbeat

import (
	"slices"
	"testing"
)

func TestAFieldOfTheSpecIsSplitAtEveryDot(t *testing.T) {
	if got := splitFieldPath(".spec.lease.durationSeconds"); !slices.Equal(got, []string{"spec", "lease", "durationSeconds"}) {
		t.Errorf("got %q", got)
	}
}

func FuzzLabelAndAnnotationKeysAreNotSplit(f *testing.F) {
	for _, key := range []string{"app", "app.kubernetes.io/name", "metadata.labels.a", "."} {
		f.Add(key)
	}
	f.Fuzz(func(t *testing.T, key string) {
		for _, field := range []string{"labels", "annotations"} {
			if got := splitFieldPath(".metadata." + field + "." + key); !slices.Equal(got, []string{"metadata", field, key}) {
				t.Errorf("got %q", got)
			}
		}
	})
}
