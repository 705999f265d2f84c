package haproxy

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func TestSettingsThatHAProxyCannotHonourAreNamed(t *testing.T) {
	get := func(action v1alpha1.HTTPGetAction) func(*provider.Spec) {
		return func(s *provider.Spec) { s.HealthCheck = &v1alpha1.Probe{HTTPGet: &action} }
	}
	exchange := func(action v1alpha1.TCPSocketAction) func(*provider.Spec) {
		return func(s *provider.Spec) { s.HealthCheck = &v1alpha1.Probe{TCPSocket: &action} }
	}
	for _, test := range []struct {
		field  string
		change func(*provider.Spec)
	}{
		{"spec.ports", func(s *provider.Spec) { s.Listeners = nil }},
		{"spec.ports", func(s *provider.Spec) { s.Listeners = append(s.Listeners, s.Listeners[0]) }},
		{"spec.algorithm", func(s *provider.Spec) { s.Algorithm = "Random" }},
		{"spec.algorithm", func(s *provider.Spec) {
			s.Algorithm, s.SessionAffinity = v1alpha1.AlgorithmLeastConnections, v1alpha1.SessionAffinityClientIP
		}},
		{"spec.sessionAffinity", func(s *provider.Spec) { s.SessionAffinity = "Cookie" }},
		{"spec.sourceRanges", func(s *provider.Spec) { s.SourceRanges = make([]netip.Prefix, 1) }},
		{"spec.idleTimeoutSeconds", func(s *provider.Spec) { s.IdleTimeoutSeconds = new(int32(maxSeconds + 1)) }},
		{"spec.healthCheck", func(s *provider.Spec) { s.HealthCheck = &v1alpha1.Probe{PeriodSeconds: -1} }},
		{"tcpSocket.sendHex", exchange(v1alpha1.TCPSocketAction{SendHex: "0g"})},
		{"only one of send and sendHex", exchange(v1alpha1.TCPSocketAction{Send: "a", SendHex: "00"})},
		{"at most 1024 bytes", exchange(v1alpha1.TCPSocketAction{Expect: strings.Repeat("a", maxExchangeBytes+1)})},
		{"httpGet.path", get(v1alpha1.HTTPGetAction{Path: "/a b"})},
		{"httpGet.httpHeaders", get(v1alpha1.HTTPGetAction{HTTPHeaders: []v1alpha1.HTTPHeader{{Name: "X-Empty"}}})},
		{"httpGet.httpHeaders", get(v1alpha1.HTTPGetAction{HTTPHeaders: []v1alpha1.HTTPHeader{{Name: "Content-Length", Value: "1"}}})},
		{"httpGet.serverName", get(v1alpha1.HTTPGetAction{Scheme: v1alpha1.URISchemeHTTPS, CABundle: []byte("x"), ServerName: "192.0.2.1"})},
		{"httpGet.caBundle", get(v1alpha1.HTTPGetAction{Scheme: v1alpha1.URISchemeHTTPS, CABundle: []byte("x"), ServerName: "db"})},
	} {
		spec := healthy(nil).Spec
		test.change(&spec)
		if refused, ok := errors.AsType[*provider.RefusedError](checkSpec(spec)); !ok || !strings.Contains(refused.Message, test.field) {
			t.Errorf("got %v, want a refusal that names %s", refused, test.field)
		}
	}
}

func TestADrainKeepsItsDeadline(t *testing.T) {
	b := mustBuild(t, nil, healthy(nil), epoch)
	start := epoch.Add(time.Hour)
	for i, change := range []func(*provider.Request){
		func(r *provider.Request) { r.Backends[0].State = provider.BackendDraining },
		func(r *provider.Request) { r.Backends[0].State = provider.BackendNotReady },
		func(r *provider.Request) { r.Backends = r.Backends[1:] },
	} {
		b = mustBuild(t, b, healthy(change), start.Add(time.Duration(i)*time.Second))
		all, err := decodeState(encodeState(balancers{b.ID: b}))
		if err != nil {
			t.Fatal(err)
		}
		if b = all[b.ID]; !b.Deadline().Equal(start.Add(provider.DefaultDrainTimeout)) {
			t.Errorf("after change %d and a restart the drain ends at %v", i, b.Deadline())
		}
	}
	if b = mustBuild(t, b, healthy(nil), start); !b.Deadline().IsZero() {
		t.Errorf("a backend that is Ready again would be cut at %v", b.Deadline())
	}
}

// Two hosts must hash a client to the same backend, whatever each has been through.
func TestTheConfigurationDoesNotDependOnHistory(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	states := []provider.BackendState{provider.BackendReady, provider.BackendNotReady, provider.BackendDraining}
	var b *balancer
	for range 200 {
		request := healthy(func(r *provider.Request) {
			r.Backends = nil
			for _, n := range random.Perm(10)[:random.IntN(10)] {
				one := backend(fmt.Sprint("b", n), fmt.Sprint("192.0.2.", 1+random.IntN(3)))
				one.State, one.Weight = states[random.IntN(3)], random.Int32N(3)
				r.Backends = append(r.Backends, one)
			}
		})
		b = mustBuild(t, b, request, epoch)
		if diff := cmp.Diff(mustBuild(t, nil, request, epoch).sections(), b.sections()); diff != "" {
			t.Fatalf("-new +old:\n%s", diff)
		}
	}
}

func TestALoneChangeIsQuickAndABurstIsBounded(t *testing.T) {
	var q reloadQueue
	q.add(&change{}, epoch)
	if got := q.deadline().Sub(epoch); got != quietStep {
		t.Errorf("a lone change waits %v", got)
	}
	for i := range 1000 {
		q.add(&change{}, epoch.Add(time.Duration(i)*10*time.Millisecond))
	}
	if got := q.deadline().Sub(epoch); got != maxWait {
		t.Errorf("the first of an endless burst waits %v", got)
	}
	later := epoch.Add(time.Minute)
	q.takeIfDue(epoch.Add(maxWait))
	q.add(&change{}, later)
	if got := q.deadline().Sub(later); got != quietStep {
		t.Errorf("a lone change after the burst waits %v", got)
	}
}
