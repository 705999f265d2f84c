package backup

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
)

func TestASwapThatFailsHalfWayIsUndone(t *testing.T) {
	for name, staged := range map[string]func(string) string{"pki alone": datadir.PKI, "etcd alone": datadir.Etcd} {
		t.Run(name, func(t *testing.T) {
			dataDir, staging := t.TempDir(), t.TempDir()
			want := []string{filepath.Join(datadir.Etcd(dataDir), "old"), filepath.Join(datadir.PKI(dataDir), "old")}
			for _, dir := range append([]string{filepath.Join(staged(staging), "new")}, want...) {
				if err := os.MkdirAll(dir, 0o700); err != nil {
					t.Fatal(err)
				}
			}
			if _, err := swap(staging, dataDir); err == nil {
				t.Fatal("the swap succeeded with a directory missing")
			}
			got, _ := filepath.Glob(filepath.Join(dataDir, "*", "*"))
			if diff := cmp.Diff(want, got); diff != "" {
				t.Errorf("the data directory changed:\n%s", diff)
			}
		})
	}
}
