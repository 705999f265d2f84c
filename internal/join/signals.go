package join

import (
	"net/http"
	"sync/atomic"
)

// signals tell Run of answers to the machine's other requests that call for an early renewal, or for new URLs.
type signals struct {
	// unauthorized means that a server has refused the certificate.
	unauthorized chan struct{}
	// recordLost means that the machine had to create its PeerEndpoint a second time.
	recordLost chan struct{}
	// registered means that this process has written the PeerEndpoint since it started or joined.
	registered atomic.Bool
	// serversAnnounced means that a heartbeat's answer has had the servers' URLs, which are then in servers.
	serversAnnounced chan struct{}
	servers          atomic.Pointer[[]string]
}

func newSignals() *signals {
	return &signals{unauthorized: make(chan struct{}, 1), recordLost: make(chan struct{}, 1), serversAnnounced: make(chan struct{}, 1)}
}

func (s *signals) announce(servers []string) {
	s.servers.Store(&servers)
	raise(s.serversAnnounced)
}

// raise never blocks, and does nothing to a nil signal.
func raise(signal chan struct{}) {
	select {
	case signal <- struct{}{}:
	default:
	}
}

// observe takes a PATCH for a registration, since a machine patches nothing else.
func (s *signals) observe(method string, status int) {
	var signal chan struct{}
	switch {
	case status == http.StatusUnauthorized:
		signal = s.unauthorized
	case method == http.MethodPatch && (status == http.StatusOK || status == http.StatusCreated):
		if s.registered.Swap(true) && status == http.StatusCreated {
			signal = s.recordLost
		}
	}
	raise(signal)
}

// answerWatcher shows each answer to signals.
type answerWatcher struct {
	next    http.RoundTripper
	signals *signals
}

func (w answerWatcher) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := w.next.RoundTrip(request)
	if err == nil {
		w.signals.observe(request.Method, response.StatusCode)
	}
	return response, err
}

// WrappedRoundTripper lets client-go reach the connections underneath.
func (w answerWatcher) WrappedRoundTripper() http.RoundTripper { return w.next }
