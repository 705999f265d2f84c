package balancer

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// fetch returns the status and then the body.
func fetch(address, path string) string {
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get("http://" + address + path)
	if err != nil {
		return err.Error()
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return fmt.Sprintf("%d\n%s", response.StatusCode, body)
}

// awaitMetrics waits for a scrape that has a line for each pattern, and none with the text absent.
func awaitMetrics(t *testing.T, address, absent string, patterns ...string) {
	t.Helper()
	eventually(t, func() error {
		text := fetch(address, "/metrics")
		for _, pattern := range patterns {
			if !regexp.MustCompile(`(?m)^peer_balancer_` + pattern + `$`).MatchString(text) {
				return fmt.Errorf("no %s in\n%s", pattern, text)
			}
		}
		if strings.Contains(text, absent) {
			return fmt.Errorf("%s is in\n%s", absent, text)
		}
		return nil
	})
}

func TestMetricsFollowABackendAndGoWithIt(t *testing.T) {
	s := startSite(t)
	address := s.at(metricsPort)
	request := web(t, "id", webPort, "a")
	s.ensure(t, request)
	s.awaitBackend(t, webPort, "a")
	held, err := net.Dial("tcp", s.at(webPort))
	must(t, err)
	labels := fmt.Sprintf(`{backend="a",name="web",namespace="default",port="7480",protocol="TCP",target="127.0.0.1:%d"`, request.Backends[0].Ports[0].Port)
	awaitMetrics(t, address, `verdict="Passing"`,
		`backend_open_connections`+labels+`} 1`, `backend_connections_total`+labels+`} 2`, `backend_connection_errors_total`+labels+`} 0`,
		`backend_sent_bytes_total`+labels+`} \d\d+`, `backend_received_bytes_total`+labels+`} \d\d+`, `backend_check`+labels+`,verdict="Unchecked"} 1`,
		`certificate_expiry_timestamp_seconds \d\.\d+e\+09`, `data_plane_up 1`)
	if got := fetch(address, "/healthz"); got != "200\nok\n" {
		t.Errorf("/healthz gave %q", got)
	}

	// Nothing listens on the new backend's port.
	dead := web(t, "id", webPort, "b")
	dead.Backends[0].Addresses[0], dead.Backends[0].Ports[0].Port = s.address, webPort+1
	s.ensure(t, dead)
	fetch(s.at(webPort), "/")
	awaitMetrics(t, address, `check{backend="a"`, `backend_open_connections`+labels+`} 1`, `backend_connection_errors_total{backend="b".*} [1-9]`)
	must(t, held.Close())
	dead.Spec.HealthCheck = &v1alpha1.Probe{TCPSocket: &v1alpha1.TCPSocketAction{}, PeriodSeconds: 1, FailureThreshold: 1}
	s.ensure(t, dead)
	awaitMetrics(t, address, `backend="a"`, `backend_check{backend="b".*verdict="Failing"} 1`)
	must(t, s.Delete(t.Context(), dead.Balancer))
	awaitMetrics(t, address, "peer_balancer_backend_", `data_plane_up 1`)
}

// twinPlane has two balancers whose series are the same, and one that has just been deleted.
// With err, the first still answers, as a parked one would.
type twinPlane struct {
	hostlb.Provider
	err error
}

func (twinPlane) List(context.Context) ([]provider.Ref, error) {
	return []provider.Ref{{ID: "gone"}, {ID: "first", Name: "web"}, {ID: "second", Name: "web"}}, nil
}

func (p twinPlane) Observe(_ context.Context, id string) ([]hostlb.Observation, error) {
	if id == "gone" {
		return nil, provider.ErrNotFound
	}
	if id == "second" && p.err != nil {
		return nil, p.err
	}
	return []hostlb.Observation{{Check: v1alpha1.CheckPassing, Open: 2}}, nil
}

func TestAScrapeSurvivesTwinsAndADataPlaneThatIsDown(t *testing.T) {
	dir := startSite(t).certDir
	credentials, err := protocol.LoadCredentials(filepath.Join(dir, "ca.crt"), filepath.Join(dir, "tls.crt"), filepath.Join(dir, "tls.key"))
	must(t, err)
	start := func(plane twinPlane) (address string) {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		must(t, err)
		var serving sync.WaitGroup
		t.Cleanup(serving.Wait)
		serving.Go(func() { serveMonitoring(t.Context(), listener, plane, credentials) })
		return listener.Addr().String()
	}
	awaitMetrics(t, start(twinPlane{}), "\npeer_balancer_data_plane_up 0\n", `backend_open_connections{.*} 4`)

	down := start(twinPlane{err: errors.New("injected")})
	awaitMetrics(t, down, "peer_balancer_data_plane_up 1", `data_plane_up 0`, `backend_open_connections{.*} 2`, `certificate_expiry_timestamp_seconds .*`)
	if got := fetch(down, "/healthz"); got != "503\nthe data plane does not answer: injected\n" {
		t.Errorf("/healthz gave %q", got)
	}
}
