//go:build e2e && benchmark

package benchmark_test

import (
	"context"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset/scheme"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const storedPeers = "/peer-apiserver/" + v1alpha1.GroupName + "/peerendpoints/" + namespace + "/"

// fleetWatch follows the readiness of peers in the server's embedded etcd. A watch through the API would
// have to queue with the peers in a storm, and after a restart it would list again and miss what came between.
type fleetWatch struct {
	etcd *clientv3.Client

	mu sync.Mutex
	// unhealthy are the peers that are meant to stop being Ready. The other fields leave them out.
	unhealthy map[string]departure
	ready     map[string]bool
	lastReady time.Time
	// losses counts how often a peer stopped being Ready.
	losses int
}

// departure says when and why a peer first stopped being Ready. It is zero until then.
type departure struct {
	at     time.Time
	reason string
}

func watchFleet(t *testing.T, replicas ...*framework.Server) *fleetWatch {
	etcd := framework.EmbeddedEtcd(t, replicas...)
	w := &fleetWatch{etcd: etcd, unhealthy: map[string]departure{}, ready: map[string]bool{}}
	// The client resumes this watch at the revision where it broke off.
	changes := etcd.Watch(t.Context(), storedPeers, clientv3.WithPrefix(), clientv3.WithRev(w.revision(t)))
	var running sync.WaitGroup
	running.Go(func() {
		var ended error
		for response := range changes {
			ended = response.Err()
			for _, event := range response.Events {
				// A deletion has no value, and counts as not Ready.
				var peer v1alpha1.PeerEndpoint
				if event.Type == clientv3.EventTypePut {
					if _, _, err := scheme.Codecs.UniversalDeserializer().Decode(event.Kv.Value, nil, &peer); err != nil {
						t.Errorf("decoding %s: %v", event.Kv.Key, err)
					}
				}
				w.record(strings.TrimPrefix(string(event.Kv.Key), storedPeers), peer.Status.Conditions)
			}
		}
		if t.Context().Err() == nil {
			t.Errorf("the watch on the peers ended early (error: %v)", ended)
		}
	})
	t.Cleanup(running.Wait)
	return w
}

func (w *fleetWatch) record(name string, conditions []metav1.Condition) {
	w.mu.Lock()
	defer w.mu.Unlock()
	ready := meta.IsStatusConditionTrue(conditions, v1alpha1.ConditionReady)
	switch left, unhealthy := w.unhealthy[name]; {
	case unhealthy:
		if condition := meta.FindStatusCondition(conditions, v1alpha1.ConditionReady); condition != nil && !ready && left.at.IsZero() {
			w.unhealthy[name] = departure{at: time.Now(), reason: condition.Reason}
		}
	case ready && !w.ready[name]:
		w.ready[name], w.lastReady = true, time.Now()
	case !ready && w.ready[name]:
		delete(w.ready, name)
		w.losses++
	}
}

// markUnhealthy says that a peer is about to die or flap.
func (w *fleetWatch) markUnhealthy(name string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.unhealthy[name] = departure{}
	delete(w.ready, name)
}

func (w *fleetWatch) departureOf(name string) departure {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.unhealthy[name]
}

// readyPeers returns how many healthy peers are Ready, and when the last of them became so.
func (w *fleetWatch) readyPeers() (count int, since time.Time) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return len(w.ready), w.lastReady
}

// takeFalseExpiries returns how often a healthy peer has stopped being Ready since the last call.
func (w *fleetWatch) takeFalseExpiries() float64 {
	w.mu.Lock()
	defer w.mu.Unlock()
	losses := w.losses
	w.losses = 0
	return float64(losses)
}

func (w *fleetWatch) revision(t *testing.T) int64 {
	ctx, cancel := context.WithTimeout(t.Context(), framework.Timeout)
	defer cancel()
	response, err := w.etcd.Get(ctx, "any")
	framework.Must(t, err)
	return response.Header.Revision
}
