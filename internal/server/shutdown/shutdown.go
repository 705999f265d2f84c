// Package shutdown keeps a late HTTP/2 connection from holding up a graceful stop.
//
// A server that shuts down closes its listener, and then asks the HTTP/2 connections that it has to go away.
// One that is still in its TLS handshake is never asked, so the server would wait for it for a minute.
package shutdown

import (
	"net"
	"net/http"
	"sync/atomic"
)

// Listener remembers that it has been closed.
type Listener struct {
	net.Listener
	closed atomic.Bool
}

// Close closes the listener underneath.
func (l *Listener) Close() error {
	l.closed.Store(true)
	return l.Listener.Close()
}

// EndLateConnections makes each request that arrives after Close the last on its connection.
func (l *Listener) EndLateConnections(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if l.closed.Load() && req.ProtoMajor == 2 {
			w.Header().Set("Connection", "close") // net/http turns this into a GOAWAY.
		}
		next.ServeHTTP(w, req)
	})
}
