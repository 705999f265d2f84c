//go:build e2e

// Command webserver stands for a program that knows nothing of peers: any signal
// ends it at once, whatever it is doing.
//
// Usage: webserver NAME ADDRESS:PORT
package main

import (
	"fmt"
	"log"
	"net/http"
	"os"
	"sync/atomic"
)

func main() {
	name, address := os.Args[1], os.Args[2]
	var sick atomic.Bool
	finish := make(chan struct{})

	http.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprint(w, name) })
	http.HandleFunc("/pid", func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprint(w, os.Getpid()) })
	http.HandleFunc("/toggle-health", func(http.ResponseWriter, *http.Request) { sick.Store(!sick.Load()) })
	http.HandleFunc("/healthz", func(w http.ResponseWriter, _ *http.Request) {
		if sick.Load() {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	})
	// Each request for /finish lets one for /long end.
	http.HandleFunc("/finish", func(http.ResponseWriter, *http.Request) { finish <- struct{}{} })
	http.HandleFunc("/long", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Server", name)
		_ = http.NewResponseController(w).Flush()
		if r.URL.Query().Get("of") == name {
			<-finish
		}
		_, _ = fmt.Fprint(w, "finished")
	})
	log.Fatal(http.ListenAndServe(address, nil))
}
