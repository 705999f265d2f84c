package dns

import (
	"errors"
	"net/netip"
	"reflect"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func isRefusal(err error, reason, text string) bool {
	refused, ok := errors.AsType[*provider.RefusedError](err)
	return ok && refused.Reason == reason && strings.Contains(refused.Message, text)
}

func TestEverySettingIsHonouredOrRefusedByName(t *testing.T) {
	refused := map[string]provider.Spec{
		"ports":                    {Listeners: []provider.Listener{{Name: strings.Repeat("p", 63)}}},
		"addresses":                {Addresses: []netip.Addr{netip.IPv6Loopback()}},
		"sourceRanges":             {SourceRanges: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}},
		"sessionAffinity":          {SessionAffinity: v1alpha1.SessionAffinityClientIP},
		"algorithm":                {Algorithm: v1alpha1.AlgorithmRoundRobin},
		"proxyProtocol":            {ProxyProtocol: new(true)},
		"healthCheck":              {HealthCheck: &v1alpha1.Probe{}},
		"idleTimeoutSeconds":       {IdleTimeoutSeconds: new(int32(1))},
		"parameters":               {Parameters: map[string]string{"serviceName": "db"}},
		"service":                  {Service: &v1alpha1.ServiceOrigin{}},
		"backupSelector":           {BackupSelector: &metav1.LabelSelector{}},
		"maxConnectionsPerBackend": {MaxConnectionsPerBackend: new(int32(1))},
	}
	for name, spec := range refused {
		if _, err := parseSettings(spec); !isRefusal(err, v1alpha1.ReasonUnsupported, name+":") {
			t.Errorf("%s: got %v", name, err)
		}
	}
	for field := range reflect.TypeFor[provider.Spec]().Fields() {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		// Floating is a part of Addresses.
		if _, ok := refused[name]; !ok && name != "listeners" && name != "drainTimeoutSeconds" && name != "floating" {
			t.Errorf("the provider must honour or refuse %s", name)
		}
	}
	harmless := provider.Spec{SessionAffinity: v1alpha1.SessionAffinityNone, ProxyProtocol: new(false), DrainTimeoutSeconds: new(int32(0))}
	if _, err := parseSettings(harmless); err != nil {
		t.Error(err)
	}
}

func TestPublishNotReadyAddressesIsABoolean(t *testing.T) {
	for value, want := range map[string]struct{ set, refused bool }{"true": {set: true}, "True": {set: true}, "false": {}, "yes": {refused: true}, "": {refused: true}} {
		got, err := parseSettings(provider.Spec{Parameters: map[string]string{parameterPublishNotReady: value}})
		if got.publishNotReady != want.set || (err != nil) != want.refused {
			t.Errorf("%q: got %+v, %v", value, got, err)
		}
	}
}
