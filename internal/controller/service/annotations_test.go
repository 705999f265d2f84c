package service

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	addresses     = v1alpha1.AnnotationAddresses
	healthCheck   = v1alpha1.AnnotationHealthCheck
	proxyProtocol = v1alpha1.AnnotationProxyProtocol
)

func annotated(key, value string) *corev1.Service {
	service := healthyService()
	service.Spec.IPFamilies = []corev1.IPFamily{corev1.IPv4Protocol, corev1.IPv6Protocol}
	service.Annotations = map[string]string{key: value}
	return service
}

func TestAnnotationsBecomeSettingsAndNotParameters(t *testing.T) {
	type settings struct {
		Addresses     []string
		ProxyProtocol *bool
		HealthCheck   *v1alpha1.Probe
	}
	livez := settings{HealthCheck: &v1alpha1.Probe{HTTPGet: &v1alpha1.HTTPGetAction{Port: new(intstr.FromInt32(10256)), Path: "/livez"}, PeriodSeconds: 5}}
	for _, test := range []struct {
		key, value string
		want       settings
	}{
		{addresses, "192.0.2.100", settings{Addresses: []string{"192.0.2.100"}}},
		{addresses, " 2001:DB8::0:1 , ::ffff:192.0.2.100\n", settings{Addresses: []string{"2001:db8::1", "192.0.2.100"}}},
		{proxyProtocol, "true", settings{ProxyProtocol: new(true)}},
		{proxyProtocol, "false", settings{ProxyProtocol: new(false)}},
		{healthCheck, "none\n", settings{}},
		{healthCheck, "{}", settings{HealthCheck: &v1alpha1.Probe{}}},
		{healthCheck, `{"httpGet": {"port": 10256, "path": "/livez"}, "periodSeconds": 5}`, livez},
		{healthCheck, "\ufeffhttpGet:\r\n  port: 10256\r\n  path: /livez\r\nperiodSeconds: 5\r\n", livez},
		{v1alpha1.AnnotationProvider, "edge", settings{}},
		{v1alpha1.GroupName + "/unknown", "x", settings{}},
	} {
		spec := bindingFor(t, annotated(test.key, test.value)).Spec
		if diff := cmp.Diff(test.want, settings{spec.Addresses, spec.ProxyProtocol, spec.HealthCheck}); diff != "" || len(spec.Parameters) > 0 {
			t.Errorf("%s: %q gave the parameters %v and (-want +got):\n%s", test.key, test.value, spec.Parameters, diff)
		}
	}
}

func TestABadValueNamesItsAnnotationAndTheCause(t *testing.T) {
	ipv4Only, otherIP := annotated(addresses, "2001:db8::1"), annotated(addresses, "192.0.2.100")
	ipv4Only.Spec.IPFamilies, otherIP.Spec.LoadBalancerIP = ipv4Only.Spec.IPFamilies[:1], "192.0.2.101"
	for want, service := range map[string]*corev1.Service{
		`"" is not an IP address`:        annotated(addresses, ""),
		`"192.0.2.0/24" is not an IP`:    annotated(addresses, "192.0.2.0/24"),
		`"fe80::1%eth0" is not an IP`:    annotated(addresses, "fe80::1%eth0"),
		"two IPv4 addresses":             annotated(addresses, "192.0.2.100,192.0.2.101"),
		"spec.ipFamilies are [IPv4]":     ipv4Only,
		"spec.loadBalancerIP":            otherIP,
		`"v2" must be "true" or "false"`: annotated(proxyProtocol, "v2"),
		"it is empty":                    annotated(healthCheck, " "),
		"must be none, or a check":       annotated(healthCheck, "off"),
		`unknown field "period"`:         annotated(healthCheck, "{period: 5}"),
		"healthCheck.httpGet.port":       annotated(healthCheck, "{httpGet: {port: 70000}}"),
		"Nodes have no named ports":      annotated(healthCheck, "{httpGet: {port: health}}"),
		"only in an LBBinding":           annotated(healthCheck, "{tcpSocket: {port: 2379, send: hello}}"),
	} {
		_, err := specFor(service)
		for key := range service.Annotations {
			if err == nil || !strings.Contains(err.Error(), "annotation "+key+": ") || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v, want an error with %s and %q", err, key, want)
			}
		}
	}
}

func FuzzAnnotationsGiveAValidSpecOrAShortError(f *testing.F) {
	f.Add("192.0.2.1, 2001:db8::1", "{httpGet: {port: 1, path: /}}")
	f.Add(strings.Repeat("1", 5000), "{"+strings.Repeat("a", 5000)+": 1}")
	f.Fuzz(func(t *testing.T, list, check string) {
		service := annotated(addresses, list)
		service.Annotations[healthCheck] = check
		spec, err := specFor(service)
		if err != nil && len(err.Error()) > 4096 {
			t.Errorf("the error has %d bytes", len(err.Error()))
		}
		if all := spec.Addresses; len(all) > 2 || len(all) == 2 && netip.MustParseAddr(all[0]).Is4() == netip.MustParseAddr(all[1]).Is4() {
			t.Errorf("%q gave %v", list, all)
		}
	})
}
