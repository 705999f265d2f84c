//go:build e2e

// Barerelay is the least that relays TCP with Go's net package. It has no timeout, count, limit or choice of
// backend, so the benchmark can tell the cost of the runtime and the kernel from that of the proxy provider.
//
// Usage: barerelay LISTEN BACKEND
package main

import (
	"context"
	"log"
	"net"
	"os"
	"sync"
)

var buffers = sync.Pool{New: func() any { return new([16 << 10]byte) }}

func main() {
	config := net.ListenConfig{KeepAlive: -1}
	config.SetMultipathTCP(false)
	listener, err := config.Listen(context.Background(), "tcp4", os.Args[1])
	for err == nil {
		var client net.Conn
		if client, err = listener.Accept(); err == nil {
			go relay(client, os.Args[2])
		}
	}
	log.Fatal(err)
}

func relay(client net.Conn, address string) {
	defer func() { _ = client.Close() }()
	backend, err := (&net.Dialer{KeepAlive: -1}).Dial("tcp", address)
	if err != nil {
		return
	}
	defer func() { _ = backend.Close() }()
	var answers sync.WaitGroup
	answers.Go(func() {
		carry(client, backend)
		_ = client.(*net.TCPConn).CloseWrite()
	})
	carry(backend, client)
	_ = backend.Close()
	answers.Wait()
}

// carry does not use io.Copy, which would splice. That costs a short connection more.
func carry(to, from net.Conn) {
	buffer := buffers.Get().(*[16 << 10]byte)
	defer buffers.Put(buffer)
	for {
		n, err := from.Read(buffer[:])
		if err == nil {
			_, err = to.Write(buffer[:n])
		}
		if err != nil {
			return
		}
	}
}
