package service

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/cloud"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func TestEverySettingOfAServiceReachesItsBinding(t *testing.T) {
	service := healthyService()
	service.Annotations = map[string]string{
		"tier": "gold", corev1.LastAppliedConfigAnnotation: "{}", corev1.AnnotationLoadBalancerSourceRangesKey: "198.51.100.7/24, 192.0.2.0/24",
	}
	spec := &service.Spec
	spec.Ports = []corev1.ServicePort{{Name: "a", Protocol: "TCP", Port: 80, NodePort: 30080}, {Name: "b", Protocol: "UDP", Port: 53}}
	spec.LoadBalancerIP = " 192.000.2.1"
	spec.SessionAffinity = corev1.ServiceAffinityClientIP
	spec.SessionAffinityConfig = &corev1.SessionAffinityConfig{ClientIP: &corev1.ClientIPConfig{TimeoutSeconds: new(int32(60))}}
	spec.IPFamilies = []corev1.IPFamily{corev1.IPv6Protocol, corev1.IPv4Protocol}
	spec.ExternalTrafficPolicy, spec.HealthCheckNodePort = corev1.ServiceExternalTrafficPolicyLocal, 31000

	want := v1alpha1.LBBindingSpec{
		NodeSelector: &metav1.LabelSelector{},
		Ports: []v1alpha1.BindingPort{
			{Name: "a", Protocol: "TCP", Port: 80, TargetPort: new(intstr.FromInt32(30080))}, {Name: "b", Protocol: "UDP", Port: 53},
		},
		Addresses:       []string{"192.0.2.1"},
		SourceRanges:    []string{"192.0.2.0/24", "198.51.100.0/24"},
		SessionAffinity: v1alpha1.SessionAffinityClientIP,
		OnLivenessLoss:  v1alpha1.LivenessLossKeepBackends,
		DeletionPolicy:  v1alpha1.DeletionPolicyDelete,
		Parameters:      map[string]string{"tier": "gold"},
		Service: &v1alpha1.ServiceOrigin{
			Name: "web", UID: "1", ExternalTrafficPolicy: "Local", HealthCheckNodePort: 31000, IPFamilies: []v1alpha1.IPFamily{"IPv6", "IPv4"},
			SessionAffinityTimeoutSeconds: new(int32(60)), SpecHash: cloud.SpecHash(service),
		},
	}
	if diff := cmp.Diff(want, bindingFor(t, service).Spec); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestAnUnreadableSettingIsNamed(t *testing.T) {
	badIP, badRanges := healthyService(), healthyService()
	badIP.Spec.LoadBalancerIP = "lb.example.com"
	badRanges.Annotations = map[string]string{corev1.AnnotationLoadBalancerSourceRangesKey: "office"}
	for want, service := range map[string]*corev1.Service{"spec.loadBalancerIP": badIP, "load-balancer-source-ranges": badRanges} {
		if _, err := specFor(service); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error that names %s", err, want)
		}
	}
}

// kube-apiserver validates neither loadBalancerIP nor, strictly, the ranges.
func FuzzSpecForNormalizesAddresses(f *testing.F) {
	f.Add("010.0.0.1", " 10.0.0.1/8,::ffff:1.2.3.0/120")
	f.Add("::ffff:192.0.2.1", "")
	f.Fuzz(func(t *testing.T, ip, ranges string) {
		service := healthyService()
		service.Spec.LoadBalancerIP = ip
		service.Annotations = map[string]string{corev1.AnnotationLoadBalancerSourceRangesKey: ranges}
		spec, err := specFor(service)
		if err == nil && strings.TrimSpace(ranges) != "" && len(spec.SourceRanges) == 0 {
			t.Errorf("%q admits everyone", ranges)
		}
		for _, address := range spec.Addresses {
			if _, err := netip.ParseAddr(address); err != nil {
				t.Error(err)
			}
		}
		for _, prefix := range spec.SourceRanges {
			if _, err := netip.ParsePrefix(prefix); err != nil {
				t.Error(err)
			}
		}
	})
}

func TestIngressHasTheDefaultsThatKubeAPIServerStores(t *testing.T) {
	got := statusFor(&v1alpha1.LBBinding{Status: v1alpha1.LBBindingStatus{Ingress: []v1alpha1.Ingress{
		{IP: "192.0.2.1"},
		{IP: "192.0.2.2", IPMode: "Proxy"},
		{Hostname: "lb.example.com", Ports: []v1alpha1.IngressPort{{Port: 80, Protocol: "TCP", Error: "Taken"}}},
	}}})
	want := []corev1.LoadBalancerIngress{
		{IP: "192.0.2.1", IPMode: new(corev1.LoadBalancerIPModeVIP)},
		{IP: "192.0.2.2", IPMode: new(corev1.LoadBalancerIPModeProxy)},
		{Hostname: "lb.example.com", Ports: []corev1.PortStatus{{Port: 80, Protocol: "TCP", Error: new("Taken")}}},
	}
	if diff := cmp.Diff(want, got.Ingress); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}
