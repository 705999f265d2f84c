package datadir

import (
	"errors"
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

func TestARestoreThatWasCutShortIsNoticedOnlyWhileTheCAsAreMissing(t *testing.T) {
	dir := t.TempDir()
	if err := CheckNoRestoreWasCutShort(dir); err != nil {
		t.Errorf("an empty directory: %v", err)
	}
	if _, err := os.MkdirTemp(dir, RestoreStaging); err != nil || CheckNoRestoreWasCutShort(dir) == nil {
		t.Errorf("a directory that has only what a restore staged passes (%v)", err)
	}
	if err := errors.Join(os.Mkdir(PKI(dir), 0o700), CheckNoRestoreWasCutShort(dir)); err != nil {
		t.Errorf("with the CAs in place: %v", err)
	}
}
