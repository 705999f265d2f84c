package etcdmembers

import (
	"context"
	"errors"
	"io"
	"net"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
)

func TestEndpointsAreKnownByTheAddressThatClientsDial(t *testing.T) {
	for endpoint, want := range map[string]string{
		"https://localhost:2379":  "localhost:2379",
		"http://127.0.0.1:2379/":  "127.0.0.1:2379",
		"http://[::1]:2379":       "[::1]:2379",
		"localhost:2379":          "localhost:2379",
		"127.0.0.1:2379":          "127.0.0.1:2379",
		"unix:///run/etcd.socket": "",
		"unixs://etcd:2379":       "",
	} {
		if got, err := tcpAddress(endpoint); got != want || (err != nil) != (want == "") {
			t.Errorf("%s: got %q, %v; want %q", endpoint, got, err, want)
		}
	}
}

func TestConnectionsFollowTheChecks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const good, bad = "localhost:1", "localhost:2"
		pool, err := NewPool([]string{good, bad})
		if err != nil {
			t.Fatal(err)
		}
		var silent, refusing atomic.Bool
		go pool.Run(t.Context(), func(ctx context.Context, endpoint string) error {
			if endpoint == bad && silent.Load() {
				<-ctx.Done()
			}
			return ctx.Err()
		})
		dial := func(address string, patience time.Duration) (net.Conn, error) {
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			defer cancel()
			return pool.Dialer(func(context.Context, string, string) (net.Conn, error) {
				if refusing.Load() {
					return nil, syscall.ECONNREFUSED
				}
				conn, _ := net.Pipe()
				return conn, nil
			})(ctx, "tcp", address)
		}
		closed := func(conn net.Conn) bool { return errors.Is(conn.SetDeadline(time.Time{}), io.ErrClosedPipe) }

		toGood, goodErr := dial(good, time.Second)
		toBad, badErr := dial(bad, time.Second)
		if err := errors.Join(goodErr, badErr); err != nil {
			t.Fatal(err)
		}
		silent.Store(true)
		time.Sleep(time.Second)
		if closed(toGood) || !closed(toBad) {
			t.Fatalf("closed: to the good member %v, to the bad one %v", closed(toGood), closed(toBad))
		}
		if _, err := dial(bad, time.Minute); !errors.Is(err, errAvoided) {
			t.Fatalf("dialling the bad member: %v", err)
		}

		silent.Store(false)
		refusing.Store(true)
		time.AfterFunc(15*time.Second, func() { refusing.Store(false) })
		if toBad, err = dial(bad, 20*time.Second); err != nil {
			t.Fatalf("one dial did not outlast the member's return: %v", err)
		}
		if err := errors.Join(toGood.Close(), toBad.Close()); err != nil || len(pool.connections) > 0 {
			t.Errorf("%d connections are left after closing all: %v", len(pool.connections), err)
		}
	})
}

func TestAPoolIsReadyOnlyOnceItAvoidsAMemberThatNeverAnswered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const good, bad = "localhost:1", "localhost:2"
		pool, err := NewPool([]string{good, bad})
		if err != nil {
			t.Fatal(err)
		}
		go pool.Run(t.Context(), func(ctx context.Context, endpoint string) error {
			if endpoint == bad {
				<-ctx.Done()
			}
			return ctx.Err()
		})
		synctest.Wait()
		if pool.Ready() == nil {
			t.Fatal("the pool is ready while it uses a member that has never answered")
		}
		time.Sleep(time.Second)
		if err := pool.Ready(); err != nil || pool.inUse(bad) {
			t.Fatalf("after a second: %v; the bad member is in use: %v", err, pool.inUse(bad))
		}
	})
}
