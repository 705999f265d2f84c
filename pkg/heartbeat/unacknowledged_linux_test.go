package heartbeat

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/connrotation"
)

func TestTheKernelTellsWhetherBytesWereAcknowledged(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	// client-go dials like this if the certificate is in a file, or comes from a plug-in.
	conn, err := connrotation.NewDialer((&net.Dialer{}).DialContext).Dial("tcp", listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	await := func(want bool) {
		t.Helper()
		if wait.PollUntilContextTimeout(t.Context(), 10*time.Millisecond, 30*time.Second, true, func(context.Context) (bool, error) {
			return hasUnacknowledged(tls.Client(conn, nil)) == want, nil
		}) != nil {
			t.Fatalf("it never said %v", want)
		}
	}

	// The kernel acknowledges for a process that does nothing, until its buffer is full.
	_, _ = conn.Write([]byte("renewal"))
	await(false)
	go func() { _, _ = io.Copy(conn, io.LimitReader(zeros{}, 1<<28)) }()
	await(true)
}

func TestAConnectionWithNoSocketIsNotTrusted(t *testing.T) {
	conn, _ := net.Pipe()
	if !hasUnacknowledged(conn) {
		t.Error("a dead path would be taken for a frozen server")
	}
}

type zeros struct{}

func (zeros) Read(p []byte) (int, error) { return len(p), nil }
