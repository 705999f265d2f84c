package cloud

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	cloudprovider "k8s.io/cloud-provider"
	"k8s.io/cloud-provider/api"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/fencing"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider/conformance"
	"github.com/peer-apiserver/peer-apiserver/test/recordingcloud"
)

func TestConformance(t *testing.T) {
	var cloud *recordingcloud.Cloud
	conformance.Run(t, conformance.Config{
		New: func(t *testing.T) provider.Provider {
			cloud = recordingcloud.New()
			return open(t, cloud.Provider(), Config{}, Cluster{})
		},
		Restart: func(t *testing.T, _ provider.Provider) provider.Provider {
			return open(t, cloud.Provider(), Config{}, Cluster{})
		},
		Targets: func(_ *testing.T, ref provider.Ref) (targets []netip.Addr) {
			for _, balancer := range cloud.Balancers() {
				for _, node := range balancer.Nodes {
					if balancer.Service.UID == types.UID(ref.ID) {
						targets = append(targets, netip.MustParseAddr(node.Status.Addresses[0].Address))
					}
				}
			}
			return targets
		},
	})
}

func TestEachChangeMakesTheCheapestCall(t *testing.T) {
	edit := func(edit func(*provider.Backend)) func(*fixture) {
		return func(f *fixture) { f.editBackend(edit) }
	}
	ensure, update := []recordingcloud.Verb{recordingcloud.Ensure}, []recordingcloud.Verb{recordingcloud.Update}
	for name, test := range map[string]struct {
		change func(*fixture)
		want   []recordingcloud.Verb
	}{
		"nothing":     {func(*fixture) {}, nil},
		"equal slice": {edit(func(*provider.Backend) {}), nil},
		"a backend joins unready": {func(f *fixture) {
			f.request.Backends = append([]provider.Backend{backend(0, 5432)}, f.request.Backends...)
			f.request.Backends[0].State = provider.BackendNotReady
		}, nil},
		"join":        {func(f *fixture) { f.request.Backends = append(f.request.Backends, backend(3, 5432)) }, update},
		"drain":       {edit(func(b *provider.Backend) { b.State = provider.BackendDraining }), update},
		"address":     {edit(func(b *provider.Backend) { b.Addresses = backend(9, 1).Addresses }), update},
		"provider ID": {edit(func(b *provider.Backend) { b.ProviderID = "recording://other" }), update},
		"parameters":  {func(f *fixture) { f.request.Spec.Parameters = map[string]string{"a": "b"} }, ensure},
		"the backends' port": {func(f *fixture) {
			f.request.Backends = []provider.Backend{backend(1, 6432), backend(2, 6432)}
		}, ensure},
		"resync": {func(f *fixture) { f.request.Resync = true }, ensure},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, Config{})
			first := f.ensure()
			f.expectCalls(recordingcloud.Ensure)
			test.change(f)
			expect(t, "status", first, f.ensure())
			f.expectCalls(test.want...)
		})
	}
}

func TestANewTermEnsuresAnUnchangedBalancerAgain(t *testing.T) {
	f := newFixture(t, Config{})
	f.ensure()
	if _, err := f.provider.Ensure(fencing.WithTerm(t.Context(), 2), f.request); err != nil {
		t.Fatal(err)
	}
	f.expectCalls(recordingcloud.Ensure, recordingcloud.Ensure)
}

func TestCloudErrorsKeepTheirMeaningWhenWrapped(t *testing.T) {
	calls := map[string]func(*fixture) error{
		"ensure": func(f *fixture) error {
			f.request.Resync = true
			_, err := f.provider.Ensure(f.Context(), f.request)
			return err
		},
		"update": func(f *fixture) error {
			f.request.Backends = f.request.Backends[:1]
			_, err := f.provider.Ensure(f.Context(), f.request)
			return err
		},
		"delete": func(f *fixture) error { return f.provider.Delete(f.Context(), f.request.Balancer) },
	}
	wrappings := map[string]func(error) error{
		"bare":    func(err error) error { return err },
		"wrapped": func(err error) error { return fmt.Errorf("listener: %w", err) },
	}
	for verb, call := range calls {
		for wrapping, wrap := range wrappings {
			t.Run(verb+"/"+wrapping, func(t *testing.T) {
				f := newFixture(t, Config{})
				f.ensure()

				f.failWith(wrap(api.NewRetryError("provisioning", 7*time.Second)))
				if retry, ok := errors.AsType[*provider.RetryError](call(f)); !ok || retry.After != 7*time.Second {
					t.Errorf("RetryError became %+v", retry)
				}

				f.failWith(wrap(cloudprovider.ImplementedElsewhere))
				err := call(f)
				if refused, ok := errors.AsType[*provider.RefusedError](err); verb == "ensure" && (!ok || refused.Reason != ReasonImplementedElsewhere) ||
					verb != "ensure" && err != nil {
					t.Errorf("ImplementedElsewhere became %v", err)
				}
				if got := f.cloud.Records()[2].Verb; !strings.EqualFold(string(got), verb) {
					t.Errorf("the repeated call was %s", got)
				}
			})
		}
	}
}

func TestAFailedUpdateIsRepairedByAnEnsure(t *testing.T) {
	f := newFixture(t, Config{})
	f.cloud.Lose(f.ensure().Name)
	f.request.Backends = f.request.Backends[:1]
	if _, err := f.provider.Ensure(t.Context(), f.request); err == nil {
		t.Fatal("updating a lost balancer succeeded")
	}
	f.ensure()
	f.expectCalls(recordingcloud.Ensure, recordingcloud.Update, recordingcloud.Ensure)
	expect(t, "nodes", []string{"db-1"}, f.balancer().NodeNames())
}

func TestAPendingUpdateIsUndoneWhenTheBackendsReturn(t *testing.T) {
	f := newFixture(t, Config{})
	f.ensure()
	fewer := f.request
	fewer.Backends = fewer.Backends[:1]
	f.failWith(api.NewRetryError("under way", time.Second))
	if _, err := f.provider.Ensure(t.Context(), fewer); err == nil {
		t.Fatal("a pending update succeeded")
	}
	f.failWith(nil)
	f.ensure()
	f.expectCalls(recordingcloud.Ensure, recordingcloud.Update, recordingcloud.Update)
}

func TestPreserveBackendsStillAppliesSpecChangesToABalancerCreatedInThisTerm(t *testing.T) {
	f := newFixture(t, Config{})
	f.request.Backends, f.request.PreserveBackends = nil, true
	f.ensure()
	f.request.Spec.Parameters = map[string]string{"tier": "gold"}
	f.ensure()
	expect(t, "annotations", f.request.Spec.Parameters, f.balancer().Service.Annotations)
}

func TestDeleteDoesNotCheckThatTheBalancerExists(t *testing.T) {
	f := newFixture(t, Config{})
	if err := f.provider.Delete(t.Context(), f.request.Balancer); err != nil {
		t.Fatal(err)
	}
	f.expectCalls(recordingcloud.Delete)
}

func TestACloudMayModifyItsArguments(t *testing.T) {
	f := newFixture(t, Config{})
	f.request.Spec.Parameters = map[string]string{"a": "b"}
	f.cloud.Intercept(func(_ context.Context, call recordingcloud.Call) error {
		call.Service.Annotations["a"] = "changed"
		call.Nodes[0] = &corev1.Node{}
		return nil
	})
	f.ensure()
	f.cloud.Intercept(nil)
	f.request.Resync = true
	f.ensure()
	expect(t, "annotations", map[string]string{"a": "b"}, f.balancer().Service.Annotations)
	expect(t, "nodes", []string{"db-1", "db-2"}, f.balancer().NodeNames())
}
