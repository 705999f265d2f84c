package agent

import (
	"context"
	"net"
	"testing"
	"time"
)

func TestSilenceFailsOnlyAServiceThatHasReactedBefore(t *testing.T) {
	// The service closes a connection (c), greets (g), or leaves it alone (-). A check passes (P)
	// or fails (F).
	for name, test := range map[string]struct{ service, want string }{
		"frozen and resumed":                {"c--c", "PFFP"},
		"greeting, then frozen":             {"g-", "PF"},
		"never reacts":                      {"--", "PP"},
		"never reacts, but exits once":      {"-c--", "PPPP"},
		"slow to start, then later, frozen": {"-cc-", "PPPF"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var detector freezeDetector
			var got string
			for _, behaviour := range test.service {
				if exchangeWith(t, &detector, behaviour) == nil {
					got += "P"
				} else {
					got += "F"
				}
			}
			if got != test.want {
				t.Errorf("the checks went %s, want %s", got, test.want)
			}
		})
	}
}

func exchangeWith(t *testing.T, detector *freezeDetector, behaviour rune) error {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	conn, err := net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	service, err := listener.Accept()
	if err != nil {
		t.Fatal(err)
	}
	defer service.Close()

	timeout := time.Minute
	switch behaviour {
	case 'c':
		_ = service.Close()
	case 'g':
		_, _ = service.Write([]byte("220 ready\r\n"))
	default:
		timeout = 20 * time.Millisecond
	}
	ctx, cancel := context.WithTimeout(t.Context(), timeout)
	defer cancel()
	// Close at the timeout, as the prober does. Skip that when the detector sets a read deadline,
	// which could race with it.
	if detector.confidence > 0 {
		defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	}
	return detector.exchange(ctx, conn)
}
