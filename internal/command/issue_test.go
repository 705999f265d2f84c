package command

import (
	"strings"
	"testing"
)

func TestNoCertificateIsIssuedForInvalidLabels(t *testing.T) {
	for text, want := range map[string]string{"app=a,app=b": "two values", "app": "KEY=VALUE", "a/b/c=1": "a/b/c", "app=a b": "a b"} {
		if _, err := parsePeer("n", "a", strings.Split(text, ","), nil); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("--labels %s: got %v, want an error with %q", text, err, want)
		}
	}
}
