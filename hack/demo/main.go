// Command demo is the tour behind "make demo". It runs the programs in bin/ on loopback, checks each result
// that it shows, and cleans up afterwards.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"
)

func main() {
	var err error
	if len(os.Args) == 4 && os.Args[1] == "serve" {
		err = serve(os.Args[2], os.Args[3])
	} else {
		err = run()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}

// serve is the HTTP server that the agents wrap. Like an ordinary program, it knows nothing about peers and
// has no graceful shutdown.
func serve(name, port string) error {
	return http.ListenAndServe("127.0.0.1:"+port, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, name)
	}))
}

func run() error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	ctx, cancel := context.WithTimeout(ctx, 3*time.Minute)
	defer cancel()
	dir, err := os.MkdirTemp("", "demo")
	if err != nil {
		return err
	}
	t := &tour{programs: programs{dir: dir}, agents: map[string]*program{}}
	for i, step := range []struct {
		title string
		take  func(context.Context) error
	}{
		{"Start a standalone server", t.startServer},
		{"Run three HTTP servers under peer-agent", t.startPeers},
		{"Ask for a load balancer over them", t.bind},
		{"Requests are spread", t.spread},
		{"Restart one under load: the agent drains it first", t.restartOne},
		{"Lose one without warning: requests follow the live ones", t.loseOne},
	} {
		fmt.Printf("\n%d. %s\n\n", i+1, step.title)
		if err := step.take(ctx); err != nil {
			t.stopAll()
			return errors.Join(err, fmt.Errorf("the logs are in %s", dir))
		}
	}
	t.stopAll()
	fmt.Println("\nEvery check passed. Next: make run, and docs/joining.md.")
	return os.RemoveAll(dir)
}
