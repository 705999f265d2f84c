//go:build e2e

// Command current is a fleet of peers on this tree's pkg/heartbeat, each with the agent's transport.
package main

import (
	"errors"
	"io"
	"net/http"
	"net/rpc"
	"strings"

	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/peer-apiserver/peer-apiserver/internal/failover"
	"github.com/peer-apiserver/peer-apiserver/pkg/heartbeat"
	"github.com/peer-apiserver/peer-apiserver/test/benchmark/fleet"
)

var errKilled = errors.New("the peer was killed")

func main() {
	machines := &Machines{}
	utilruntime.Must(rpc.Register(machines))
	fleet.Main(machines.connect)
}

func (m *Machines) connect(kubeconfig string, observer *fleet.Observer) (_ heartbeat.Client, err error) {
	config := m.configOf(kubeconfig)
	if config == nil {
		if config, err = clientcmd.BuildConfigFromFlags("", kubeconfig); err != nil {
			return nil, err
		}
	}
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return observedTransport{next, observer} })
	return failover.NewClient(config, m.servers, "default")
}

// observedTransport reports the acknowledgements that pass through it.
type observedTransport struct {
	next     http.RoundTripper
	observer *fleet.Observer
}

func (t observedTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	if t.observer.Killed() {
		return nil, errKilled
	}
	response, err := t.next.RoundTrip(request)
	switch {
	case err != nil:
	case response.StatusCode == http.StatusSwitchingProtocols:
		if conn, ok := response.Body.(io.ReadWriteCloser); ok {
			response.Body = &observedStream{ReadWriteCloser: conn, observer: t.observer}
		}
	case response.StatusCode < http.StatusMultipleChoices && request.Method == http.MethodPost && strings.HasSuffix(request.URL.Path, "/lease"):
		t.observer.Acknowledged(false)
	}
	return response, err
}

// WrappedRoundTripper lets the agent's transport configure the connections underneath.
func (t observedTransport) WrappedRoundTripper() http.RoundTripper { return t.next }
