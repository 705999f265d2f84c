//go:build e2e

package install_test

import (
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestInstallMetricsOfABalancerHostAndOfCertificates(t *testing.T) {
	t.Parallel()
	host, address := framework.NewBalancer(t, nil), framework.HostPort(framework.Loopback, framework.FreePort())
	server := framework.StartServer(t, framework.ServerOptions{ProviderConfig: framework.RemoteProvider(host), Flags: []string{"--certificate-lifetime=48h"}})
	host.RunWith(t, server.Issue(t, "balancer", "lb", "--address="+host.Address, "--lifetime=72h"),
		"--metrics-address="+address, "--haproxy-binary="+framework.Tool(t, "haproxy", ""))
	backend, binding := framework.StartBackend(t, "a", framework.Loopback), framework.NewBinding("web", "web")
	binding.Spec.HealthCheck = &v1alpha1.Probe{TCPSocket: &v1alpha1.TCPSocketAction{}}
	_, err := server.Peering.PeerEndpoints("default").Create(t.Context(), backend.Peer("web"), metav1.CreateOptions{})
	framework.Must(t, err)
	_, err = server.Peering.LBBindings("default").Create(t.Context(), binding, metav1.CreateOptions{})
	framework.Must(t, err)
	framework.Eventually(t, "traffic", func() error { return framework.Reaches("http://"+host.At(int(binding.Spec.Ports[0].Port)), "a") })

	t.Log("the host's own metrics")
	var ofHost string
	framework.Eventually(t, "the traffic to show", func() (err error) {
		ofHost, err = framework.Get(http.DefaultClient, "http://"+address+"/metrics")
		for _, series := range []string{`check{backend="a",name="web",namespace="default",.*verdict="Passing"} 1`, `connections_total{.*} [1-9]`, `received_bytes_total{.*} [1-9]`} {
			if err == nil && !regexp.MustCompile("(?m)^peer_balancer_backend_"+series).MatchString(ofHost) {
				err = fmt.Errorf("no %s in\n%s", series, ofHost)
			}
		}
		return err
	})
	_, err = framework.Get(http.DefaultClient, "http://"+address+"/healthz")
	framework.Must(t, err)

	t.Log("the server's")
	awaitUp := func(want float64) {
		t.Helper()
		framework.Eventually(t, "the host's state", func() error {
			text, err := server.Direct.Raw(t.Context(), "/metrics")
			if line := fmt.Sprintf("%sup{host=%q,provider=\"remote\"} %v\n", hostMetrics, host.URL(), want); err == nil && !strings.Contains(text, line) {
				return fmt.Errorf("no line %q", line)
			}
			return err
		})
	}
	awaitUp(1)
	const day = 24 * time.Hour
	wantLeft := func(want time.Duration, name, label string) {
		t.Helper()
		if left := time.Until(time.Unix(int64(server.Metric(t, name, label)), 0)); left.Round(day) != want {
			t.Errorf("%s{%s} is %v away, want %v", name, label, left, want)
		}
	}
	for certificate, want := range map[string]time.Duration{"serving": 2 * day, "replica": 2 * day, "peer-ca": 3650 * day, "balancer-ca": 3650 * day, "loopback": 1096 * day} {
		wantLeft(want, "peer_apiserver_certificate_expiry_timestamp_seconds", fmt.Sprintf("certificate=%q", certificate))
	}
	wantLeft(3*day, hostMetrics+"certificate_expiry_timestamp_seconds", `provider="remote"`)
	_, err = server.Peering.LBProviders().Create(t.Context(), &v1alpha1.LBProvider{
		ObjectMeta: metav1.ObjectMeta{Name: "edge"}, Spec: v1alpha1.LBProviderSpec{Addresses: []string{"203.0.113.0/28"}, Announce: v1alpha1.AnnounceLayer2},
	}, metav1.CreateOptions{})
	framework.Must(t, err)
	framework.Eventually(t, "the last of the pool's metrics", func() error {
		text, err := server.Direct.Raw(t.Context(), "/metrics")
		if err == nil && !strings.Contains(text, `moves_total{provider="edge"} 0`) {
			err = errors.New("it is not there yet")
		}
		return err
	})
	// A scrape reads the metrics one by one, so the one above may have been too early for the others.
	ofServer, err := server.Direct.Raw(t.Context(), "/metrics")
	framework.Must(t, err)
	wantText(t, ofServer, `peer_apiserver_pool_free{family="IPv4",provider="edge"} 14`)
	checkServed(t, ofServer, needsBalancerHosts)
	checkDocumented(t, ofHost+ofServer)

	// Only our own: some metrics of the Kubernetes libraries break the conventions.
	own := regexp.MustCompile(`(?m)^(# \w+ )?peer_.*\n`).FindAllString(ofHost+ofServer, -1)
	if _, err := framework.Run(framework.Command{Path: framework.Tool(t, "promtool", ""), Args: []string{"check", "metrics"}}, strings.Join(own, "")); err != nil {
		t.Error(err)
	}
	host.Stop(t)
	awaitUp(0)
}
