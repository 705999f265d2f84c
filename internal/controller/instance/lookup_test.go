package instance

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

type status = v1alpha1.InstanceStatus

type stubCloud struct {
	foreign, gone, panics bool
	goneErr, describeErr  error
}

func (c stubCloud) RecognizesProviderID(string) bool { return !c.foreign }

func (c stubCloud) InstanceGone(context.Context, string) (bool, error) {
	if c.panics {
		panic("nil map")
	}
	return c.gone, c.goneErr
}

func (c stubCloud) DescribeInstance(context.Context, string) (status, error) {
	return status{Zone: "new"}, c.describeErr
}

func TestAnInstanceIsGoneOnlyIfEveryCloudSaysSo(t *testing.T) {
	running, saysGone, down := stubCloud{}, stubCloud{gone: true}, stubCloud{goneErr: errors.New("503")}
	old, oldGone, fresh := &status{Zone: "old"}, &status{Zone: "old", Gone: true}, &status{Zone: "new"}
	for name, test := range map[string]struct {
		clouds           []Cloud
		last, want       *status
		described, fails bool
	}{
		"first look":               {clouds: []Cloud{running}, want: fresh},
		"described already":        {clouds: []Cloud{running}, last: old, described: true, want: old},
		"stopped":                  {clouds: []Cloud{saysGone}, last: old, want: oldGone},
		"started again":            {clouds: []Cloud{running}, last: oldGone, described: true, want: fresh},
		"back but not described":   {clouds: []Cloud{stubCloud{describeErr: down.goneErr}}, last: oldGone, want: old, fails: true},
		"outage":                   {clouds: []Cloud{down}, last: old, want: old, fails: true},
		"outage while gone":        {clouds: []Cloud{down}, last: oldGone, want: oldGone, fails: true},
		"panic":                    {clouds: []Cloud{stubCloud{panics: true}}, last: old, want: old, fails: true},
		"in the second account":    {clouds: []Cloud{saysGone, running}, want: fresh},
		"the other account is out": {clouds: []Cloud{saysGone, down}, last: old, want: old, fails: true},
		"another cloud's":          {clouds: []Cloud{stubCloud{foreign: true, gone: true}}, last: oldGone},
		"no instance interface":    {clouds: []Cloud{stubCloud{goneErr: errors.ErrUnsupported}}},
	} {
		t.Run(name, func(t *testing.T) {
			got, err := lookUp(t.Context(), test.clouds, "i-1", test.last, test.described)
			if diff := cmp.Diff(test.want, got); diff != "" || (err != nil) != test.fails {
				t.Errorf("error %v, status (-want +got):\n%s", err, diff)
			}
		})
	}
}

func TestOnlyAChangedOrReturningInstanceIsLookedUpEarly(t *testing.T) {
	type peer = v1alpha1.PeerEndpoint
	acquire := func(p *peer) {
		p.Status.Lease = &v1alpha1.LeaseRecord{AcquireTime: new(metav1.NewMicroTime(time.Unix(1, 0)))}
	}
	for name, test := range map[string]struct {
		gone bool
		edit func(*peer)
		want bool
	}{
		"provider ID":          {edit: func(p *peer) { p.Spec.ProviderID = "i-2" }, want: true},
		"node":                 {edit: func(p *peer) { p.Spec.NodeName = "n2" }, want: true},
		"recreated":            {edit: func(p *peer) { p.UID = "2" }, want: true},
		"drain":                {edit: func(p *peer) { p.Spec.Drain = true }},
		"heartbeat":            {edit: acquire},
		"heartbeat while gone": {gone: true, edit: acquire, want: true},
	} {
		before := &peer{Status: v1alpha1.PeerEndpointStatus{Instance: &status{Gone: test.gone}}}
		after := before.DeepCopy()
		test.edit(after)
		if got := needsLookup(before, after); got != test.want {
			t.Errorf("%s: got %v, want %v", name, got, test.want)
		}
	}
}
