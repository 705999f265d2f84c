package cli

import (
	"maps"
	"testing"
)

func FuzzNoLabelOverwritesAnother(f *testing.F) {
	f.Add("a=b", "a=c")
	f.Add("a = b", "a=b")
	f.Add(" a=", "b==")
	f.Fuzz(func(t *testing.T, a, b string) {
		both, err := ParseLabels([]string{a, b})
		if err != nil {
			return
		}
		for _, pair := range []string{a, b} {
			alone, err := ParseLabels([]string{pair})
			merged := maps.Clone(both)
			maps.Copy(merged, alone)
			if err != nil || len(alone) != 1 || !maps.Equal(merged, both) {
				t.Errorf("%q alone gives %q and %v, and with the other %q", pair, alone, err, both)
			}
		}
	})
}
