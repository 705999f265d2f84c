//go:build e2e

// Package controlplane tests discovery and the service provider against real
// kube-apiservers, etcd members, HAProxy and CoreDNS.
package controlplane

import (
	"flag"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestMain(m *testing.M) {
	// The tests mostly wait, so more of them can run at once than there are cores.
	if err := flag.Set("test.parallel", "8"); err != nil {
		panic(err)
	}
	framework.Main(m)
}

func example(t *testing.T, name string) string {
	return filepath.Join(framework.Root(t), "examples", "manifests", name)
}

// same returns an error unless got and want have the same items, in any order.
func same(got []string, want ...string) error {
	if !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) {
		return fmt.Errorf("got %q, want %q", got, want)
	}
	return nil
}

func reason(peer *v1alpha1.PeerEndpoint) string {
	return meta.FindStatusCondition(peer.Status.Conditions, v1alpha1.ConditionReady).Reason
}

// expectDiscovered waits until describe, applied to each peer with this role, gives exactly the strings in
// want.
func expectDiscovered(t *testing.T, server *framework.Server, role string, describe func(*v1alpha1.PeerEndpoint) string, want ...string) {
	t.Helper()
	framework.Eventually(t, "the discovered peers", func() error {
		list, err := server.Direct.Peering.PeerEndpoints(metav1.NamespaceSystem).List(t.Context(), metav1.ListOptions{LabelSelector: v1alpha1.LabelRole + "=" + role})
		if err != nil {
			return err
		}
		var got []string
		for i := range list.Items {
			got = append(got, describe(&list.Items[i]))
		}
		return same(got, want...)
	})
}

func slicesOf(t *testing.T, kube *framework.KubeAPIServer, namespace, service string) []discoveryv1.EndpointSlice {
	t.Helper()
	list, err := kube.Kube.DiscoveryV1().EndpointSlices(namespace).List(t.Context(), metav1.ListOptions{LabelSelector: discoveryv1.LabelServiceName + "=" + service})
	framework.Must(t, err)
	return list.Items
}

// published returns a Service's endpoints as ADDRESS:PORT, with "!" before those that are not ready.
func published(t *testing.T, kube *framework.KubeAPIServer, namespace, service string) []string {
	t.Helper()
	var endpoints []string
	for _, slice := range slicesOf(t, kube, namespace, service) {
		for _, endpoint := range slice.Endpoints {
			text := framework.HostPort(strings.Join(endpoint.Addresses, ","), int(*slice.Ports[0].Port))
			if !*endpoint.Conditions.Ready {
				text = "!" + text
			}
			endpoints = append(endpoints, text)
		}
	}
	return endpoints
}

func expectPublished(t *testing.T, kube *framework.KubeAPIServer, namespace, service string, want ...string) {
	t.Helper()
	framework.Eventually(t, "the slices of "+service, func() error { return same(published(t, kube, namespace, service), want...) })
}

// writes returns the writes by one user agent in the host cluster's audit log. It leaves out TokenReviews and
// SubjectAccessReviews, which store nothing.
func writes(t *testing.T, kube *framework.KubeAPIServer, userAgent string) []string {
	t.Helper()
	var seen []string
	for _, event := range kube.AuditLog(t) {
		reads := slices.Contains([]string{"get", "list", "watch"}, event.Verb)
		if strings.HasPrefix(event.UserAgent, userAgent) && !reads && event.ObjectRef != nil && !strings.HasSuffix(event.ObjectRef.Resource, "reviews") {
			seen = append(seen, event.Verb+" "+event.ObjectRef.Resource)
		}
	}
	return seen
}
