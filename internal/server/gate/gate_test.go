package gate

import (
	"context"
	"errors"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/admission"

	"github.com/peer-apiserver/peer-apiserver/internal/apilevel"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func checking(e exchange) *peering.LBBinding {
	return &peering.LBBinding{Spec: bindingSpec{HealthCheck: &peering.Probe{TCPSocket: &e}}}
}

func write(object, old runtime.Object) admission.Attributes {
	return admission.NewAttributesRecord(object, old, peering.SchemeGroupVersion.WithKind("LBBinding"), "default", "db",
		schema.GroupVersionResource{}, "", admission.Update, nil, false, nil)
}

func TestWhichWritesChooseAFeature(t *testing.T) {
	const socket = "spec.healthCheck.tcpSocket."
	sending := checking(exchange{Send: "PING"})
	applied := &peering.LBBinding{Status: peering.LBBindingStatus{AppliedSpec: &sending.Spec}}
	for name, test := range map[string]struct {
		object, old runtime.Object
		want        string
	}{
		"a peer":                  {&peering.PeerEndpoint{}, nil, ""},
		"an invitation":           {&peering.Invitation{}, nil, "kind"},
		"a use of an invitation":  {&peering.Invitation{}, &peering.Invitation{}, ""},
		"a revocation":            {&peering.Revocation{}, nil, "kind"},
		"a credential":            {&peering.Credential{}, nil, ""},
		"a plain check":           {checking(exchange{}), nil, ""},
		"trust":                   {&peering.LBBinding{Spec: bindingSpec{OnLivenessLoss: peering.LivenessLossTrustHealthCheck}}, nil, "spec.onLivenessLoss"},
		"an exchange":             {checking(exchange{Send: "a", Expect: "b"}), &peering.LBBinding{}, socket + "send " + socket + "expect"},
		"other text to send":      {checking(exchange{Send: "INFO"}), sending, ""},
		"hex in place of text":    {checking(exchange{SendHex: "00"}), sending, socket + "sendHex"},
		"a default check":         {&peering.LBBinding{Spec: bindingSpec{Service: &peering.ServiceOrigin{DefaultHealthCheck: true}}}, nil, "spec.service.defaultHealthCheck"},
		"standbys":                {&peering.LBBinding{Spec: bindingSpec{BackupSelector: &metav1.LabelSelector{}}}, nil, "spec.backupSelector"},
		"a connection limit":      {&peering.LBBinding{Spec: bindingSpec{MaxConnectionsPerBackend: new(int32(1))}}, nil, "spec.maxConnectionsPerBackend"},
		"a label for a Service":   {&peering.LBBinding{Spec: bindingSpec{Parameters: map[string]string{"label.app": "db"}}}, nil, "spec.parameters"},
		"another parameter":       {&peering.LBBinding{Spec: bindingSpec{Parameters: map[string]string{"serviceName": "db"}}}, nil, ""},
		"giving it up":            {checking(exchange{}), sending, ""},
		"only in the status":      {applied, &peering.LBBinding{}, socket + "send"},
		"back to what is applied": {sending, applied, ""},
	} {
		var paths []string
		for _, f := range newlyUsed(test.object, test.old) {
			paths = append(paths, f.path)
		}
		if got := strings.Join(paths, " "); got != test.want {
			t.Errorf("%s chooses %q, want %q", name, got, test.want)
		}
	}
}

func TestNoFeatureIsAboveThisBuild(t *testing.T) {
	for _, f := range features {
		if f.level > apilevel.Current {
			t.Errorf("%s is at level %d; raise apilevel.Current", f.path, f.level)
		}
	}
}

func TestWhichReplicasAreBelowALevel(t *testing.T) {
	type record = v1alpha1.LeaseRecord
	ended := new(metav1.NowMicro())
	for name, test := range map[string]struct {
		annotation string
		lease      *record
		want       string
	}{
		"upgraded":                 {"2/a", &record{Holder: "a", State: v1alpha1.LeaseStateReady}, ""},
		"upgraded and expired":     {"2/a", &record{Holder: "a", EndTime: ended}, ""},
		"upgraded and registering": {"2/", nil, ""},
		"newer":                    {"3/a", &record{Holder: "a"}, ""},
		"old":                      {"", &record{Holder: "a", State: v1alpha1.LeaseStateReady}, "r (v1) is at level 1"},
		"old and registering":      {"", nil, "r (v1) is at level 1"},
		"old and expired":          {"", &record{Holder: "a", EndTime: ended}, "r (v1, whose lease has expired) is at level 1"},
		"old and stopped":          {"", &record{Holder: "a", State: v1alpha1.LeaseStateReleased, EndTime: ended}, ""},
		"rolled back":              {"2/a", &record{Holder: "b"}, "r (v1) is at level 1"},
	} {
		replica := v1alpha1.PeerEndpoint{ObjectMeta: metav1.ObjectMeta{Name: "r", Annotations: map[string]string{apilevel.Annotation: test.annotation}}}
		replica.Spec.Version, replica.Status.Lease = "v1", test.lease
		if got := strings.Join(Below(2, []v1alpha1.PeerEndpoint{replica}), ""); got != test.want {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}

func TestAFailingEtcdRefusesOnlyTheWritesThatChooseAFeature(t *testing.T) {
	for _, listErr := range []error{errors.New("no leader"), nil} {
		gate := Gate{
			OtherReplicas:    func(context.Context) ([]v1alpha1.PeerEndpoint, error) { return nil, listErr },
			RaiseStoredLevel: func(context.Context, apilevel.Level) error { return errors.New("no space") },
		}
		if err := gate.Validate(t.Context(), write(checking(exchange{}), nil), nil); err != nil {
			t.Errorf("with no feature: %v", err)
		}
		if err := gate.Validate(t.Context(), write(checking(exchange{Send: "a"}), nil), nil); !apierrors.IsServiceUnavailable(err) {
			t.Errorf("with a feature: %v", err)
		}
	}
}
