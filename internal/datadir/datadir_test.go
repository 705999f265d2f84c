package datadir

import (
	"os"
	"path/filepath"
	"testing"
)

func TestClusterNameIsGeneratedOnceAndNeverReplaced(t *testing.T) {
	dir := t.TempDir()
	if err := os.Mkdir(PKI(dir), 0o700); err != nil {
		t.Fatal(err)
	}
	first, err := ClusterName(dir)
	if err != nil || first == "" {
		t.Fatalf("got %q, %v", first, err)
	}
	if again, err := ClusterName(dir); err != nil || again != first {
		t.Errorf("got %q, %v after %q", again, err, first)
	}
	for content, want := range map[string]string{"\ufeffedited\r\n": "edited", "\n": ""} {
		if err := os.WriteFile(filepath.Join(PKI(dir), "cluster-name"), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		if got, err := ClusterName(dir); got != want || (err != nil) != (want == "") {
			t.Errorf("from %q: got %q, %v; want %q", content, got, err, want)
		}
	}
}
