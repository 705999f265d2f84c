package cloud

import (
	"errors"
	"testing"

	"k8s.io/apimachinery/pkg/types"
	cloudprovider "k8s.io/cloud-provider"
	fakecloud "k8s.io/cloud-provider/fake"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/recordingcloud"
)

func TestAnInstanceIsGoneOnlyIfTheCloudSaysSo(t *testing.T) {
	outage := errors.New("503")
	for name, test := range map[string]struct {
		id               string
		failure, wantErr error
		gone             bool
	}{
		"running":         {id: "up"},
		"stopped":         {id: "down", gone: true},
		"terminated":      {id: "absent", gone: true},
		"not found":       {id: "up", failure: cloudprovider.InstanceNotFound, gone: true},
		"not implemented": {id: "absent", failure: cloudprovider.NotImplemented},
		"outage":          {id: "absent", failure: outage, wantErr: outage},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, Config{})
			f.cloud.SetInstance("up", recordingcloud.Instance{})
			f.cloud.SetInstance("down", recordingcloud.Instance{Stopped: true})
			f.failWith(test.failure)
			if gone, err := f.provider.InstanceGone(t.Context(), test.id); gone != test.gone || !errors.Is(err, test.wantErr) {
				t.Errorf("got %v, %v; want %v, %v", gone, err, test.gone, test.wantErr)
			}
		})
	}
}

func TestTheOlderInstancesInterfaceIsSupported(t *testing.T) {
	p := open(t, &fakecloud.Cloud{
		ExistsByProviderID: true, NodeShutdown: true,
		InstanceTypes: map[types.NodeName]string{"i-1": "large"},
		Zone:          cloudprovider.Zone{FailureDomain: "a", Region: "r"},
	}, Config{}, Cluster{})
	gone, goneErr := p.InstanceGone(t.Context(), "i-1")
	got, err := p.DescribeInstance(t.Context(), "i-1")
	if err := errors.Join(goneErr, err); err != nil {
		t.Fatal(err)
	}
	expect(t, "gone", true, gone)
	expect(t, "instance", v1alpha1.InstanceStatus{Zone: "a", Region: "r", Type: "large"}, got)
}

func TestACloudWithoutInstancesSaysSo(t *testing.T) {
	p := open(t, &fakecloud.Cloud{DisableInstances: true}, Config{}, Cluster{})
	if _, err := p.InstanceGone(t.Context(), "i-1"); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("got %v", err)
	}
}

func TestAnotherCloudsIDIsNotOwned(t *testing.T) {
	p := &Provider{name: "aws"}
	for id, want := range map[string]bool{"aws:///us-east-1a/i-1": true, "i-1": true, "gce://p/z/n": false} {
		expect(t, id, want, p.RecognizesProviderID(id))
	}
}
