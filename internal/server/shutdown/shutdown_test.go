package shutdown

import (
	"context"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"golang.org/x/net/http2"
)

func TestAHandshakeThatEndsDuringShutdownDoesNotHoldItUp(t *testing.T) {
	server := httptest.NewUnstartedServer(nil)
	listener := &Listener{Listener: server.Listener}
	server.Listener, server.EnableHTTP2, server.Config.Handler = listener, true, listener.EndLateConnections(http.NotFoundHandler())
	//nolint:staticcheck // deprecated, but it is how k8s.io/apiserver sets HTTP/2 up
	if err := http2.ConfigureServer(server.Config, nil); err != nil {
		t.Fatal(err)
	}
	accepted, stopping := make(chan struct{}), make(chan struct{})
	server.Config.ConnContext = func(ctx context.Context, _ net.Conn) context.Context {
		close(accepted)
		return ctx
	}
	server.Config.RegisterOnShutdown(func() { close(stopping) })
	server.StartTLS()
	defer server.CloseClientConnections()

	conn, err := net.Dial("tcp", listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	<-accepted
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	stopped := make(chan error, 1)
	go func() { stopped <- server.Config.Shutdown(ctx) }()
	<-stopping

	client := server.Client()
	client.Transport.(*http.Transport).DialContext = func(context.Context, string, string) (net.Conn, error) { return conn, nil }
	response, err := client.Get(server.URL)
	if err != nil {
		t.Fatal(err)
	}
	if response.Body.Close(); response.ProtoMajor != 2 {
		t.Fatalf("the request used %s", response.Proto)
	}
	if err := <-stopped; err != nil {
		t.Errorf("the server did not stop: %v", err)
	}
}
