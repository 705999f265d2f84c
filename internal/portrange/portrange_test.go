package portrange

import "testing"

func FuzzAValidPortRangeIsWithinBounds(f *testing.F) {
	for _, seed := range []string{"443", "1024 - 9999", "0", "9-1", "1-65536", "-"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if low, high, ok := Parse(text); ok && (low < 1 || low > high || high > 65535) {
			t.Errorf("%q is read as %d to %d", text, low, high)
		}
	})
}
