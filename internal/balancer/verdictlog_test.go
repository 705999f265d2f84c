package balancer

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	"k8s.io/klog/v2"
	"k8s.io/klog/v2/ktesting"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func TestEachNewVerdictIsLoggedOnce(t *testing.T) {
	s := startSite(t)
	s.stop()
	s.logger = ktesting.NewLogger(ktesting.NopTL{}, ktesting.NewConfig(ktesting.BufferLogs(true), ktesting.Verbosity(0)))
	s.start(t)

	var status atomic.Int32
	status.Store(http.StatusOK)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(int(status.Load())) }))
	t.Cleanup(server.Close)
	request := web(t, "id", webPort, "steady")
	changing := request.Backends[0]
	changing.Name = "changing"
	changing.Ports = []v1alpha1.PeerPort{{Port: int32(netip.MustParseAddrPort(server.Listener.Addr().String()).Port()), Protocol: v1alpha1.ProtocolTCP}}
	request.Spec.HealthCheck = &v1alpha1.Probe{HTTPGet: &v1alpha1.HTTPGetAction{}, PeriodSeconds: 1, TimeoutSeconds: 30, FailureThreshold: 1}
	s.ensure(t, request)
	awaitLog(t, s.logger, "steady Passing")

	request.Backends = append(request.Backends, changing)
	s.ensure(t, request)
	awaitLog(t, s.logger, "steady Passing", "changing Passing")
	status.Store(http.StatusServiceUnavailable)
	awaitLog(t, s.logger, "steady Passing", "changing Passing", "changing Failing")
	status.Store(http.StatusOK)
	awaitLog(t, s.logger, "steady Passing", "changing Passing", "changing Failing", "changing Passing")
}

var verdictLine = regexp.MustCompile(`Health check changed binding="default/web" backend="(\w+)" port=7480 verdict="(\w+)"`)

// awaitLog waits until the logged verdicts are exactly those wanted.
func awaitLog(t *testing.T, logger klog.Logger, want ...string) {
	t.Helper()
	eventually(t, func() error {
		log := logger.GetSink().(ktesting.Underlier).GetBuffer().String()
		var got []string
		for _, match := range verdictLine.FindAllStringSubmatch(log, -1) {
			got = append(got, match[1]+" "+match[2])
		}
		if strings.Join(got, ", ") != strings.Join(want, ", ") {
			return fmt.Errorf("want the verdicts %q in:\n%s", want, log)
		}
		return nil
	})
}
