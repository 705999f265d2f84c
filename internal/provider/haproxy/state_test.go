package haproxy

import (
	"os"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestAReleasedStateFileOpensWhole(t *testing.T) {
	content, err := os.ReadFile("testdata/state-v1.json")
	if err != nil {
		t.Fatal(err)
	}
	all, err := decodeState(content)
	if err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(string(content), string(encodeState(all))); diff != "" {
		t.Errorf("-stored +written again:\n%s", diff)
	}
}
