package embedded

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
)

// startFull returns an etcd that was given the keys key(0), key(1), … until it hit its quota.
func startFull(t *testing.T, key func(int) string) (*Etcd, *clientv3.Client) {
	t.Helper()
	e, err := start(t.Context(), Config{DataDir: t.TempDir(), quotaBytes: 1 << 20})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(e.Close)
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{e.Endpoint()}, Logger: zap.NewNop()})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = client.Close() })
	for i := 0; err == nil && i < 100; i++ {
		_, err = client.Put(t.Context(), key(i), strings.Repeat("x", 64<<10))
		// The quota counts only what has reached the file.
		e.Server.Backend().ForceCommit()
	}
	if !errors.Is(err, rpctypes.ErrNoSpace) {
		t.Fatalf("filling etcd ended with %v", err)
	}
	if !e.NeedsDefragmenting() {
		t.Fatal("a full etcd does not ask to be defragmented")
	}
	return e, client
}

func TestAStoreFullOfHistoryTakesWritesAgain(t *testing.T) {
	e, client := startFull(t, func(int) string { return "key" })
	if err := e.Defragment(t.Context()); err != nil {
		t.Fatal(err)
	}
	if _, err := client.Put(t.Context(), "other", "value"); err != nil {
		t.Error(err)
	}
	if got, err := client.Get(t.Context(), "key"); err != nil || got.Count != 1 {
		t.Errorf("the key is lost: %v", err)
	}
}

func TestAStoreFullOfObjectsTakesWritesOnceSomeAreDeleted(t *testing.T) {
	e, client := startFull(t, func(i int) string { return fmt.Sprint("key", i) })
	// The second pass finds nothing left to compact.
	for range 2 {
		if err := e.Defragment(t.Context()); err != nil {
			t.Fatal(err)
		}
		if _, err := client.Put(t.Context(), "other", strings.Repeat("x", 512<<10)); !errors.Is(err, rpctypes.ErrNoSpace) {
			t.Fatalf("a write beyond the quota got %v", err)
		}
	}
	if _, err := client.Delete(t.Context(), "key", clientv3.WithPrefix()); err != nil {
		t.Fatal(err)
	}
	if err := e.Defragment(t.Context()); err != nil {
		t.Fatal(err)
	}
	if _, err := client.Put(t.Context(), "other", "value"); err != nil {
		t.Error(err)
	}
}
