package haproxy

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func TestAReleasedStateFileOpensWhole(t *testing.T) {
	content, err := os.ReadFile("testdata/state-v1.json")
	if err != nil {
		t.Fatal(err)
	}
	all, err := decodeState(content)
	if err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(string(content), string(encodeState(all))); diff != "" {
		t.Errorf("-stored +written again:\n%s", diff)
	}
}

func TestReusedTextEqualsTextMadeAfresh(t *testing.T) {
	states := []provider.BackendState{provider.BackendReady, provider.BackendNotReady, provider.BackendDraining}
	for seed := range uint64(30) {
		random := rand.New(rand.NewPCG(seed, 0))
		rarely := func() bool { return random.IntN(12) == 0 }
		var b *balancer
		for second := range 60 {
			request := healthy(nil)
			if request.Backends = nil; rarely() {
				request.Spec.HealthCheck = &v1alpha1.Probe{}
			}
			if !rarely() {
				request.Spec.Listeners = append(request.Spec.Listeners, provider.Listener{Name: "health", Port: 80, Protocol: v1alpha1.ProtocolTCP})
			}
			for n := range 4 {
				next := backend(fmt.Sprint("b", n), fmt.Sprint("192.0.2.", 1+random.IntN(12)/11))
				if rarely() {
					next.State, next.Weight = states[random.IntN(len(states))], random.Int32N(3)
				}
				if rarely() {
					next.Addresses = nil
				}
				if !rarely() {
					request.Backends = append(request.Backends, next)
				}
			}
			b = mustBuild(t, b, request, epoch.Add(time.Duration(second)*time.Second))
			fresh, err := newBalancer(b.Balancer, nil)
			if err != nil {
				t.Fatal(err)
			}
			whole, err := json.Marshal(b.Balancer)
			if err != nil {
				t.Fatal(err)
			}
			if diff := cmp.Diff(string(whole)+fresh.sections(), string(b.appendEntry(nil))+b.sections()); diff != "" {
				t.Fatalf("seed %d, second %d (-afresh +reused):\n%s", seed, second, diff)
			}
		}
	}
}
