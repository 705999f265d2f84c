package binding

import (
	"errors"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func TestASwitchoverShowsInStatusEventsAndMetrics(t *testing.T) {
	runScenario(t, func(s *scenario) {
		s.setFailsOn("a", "12")
		s.want(promptly, "0+2/2 ChecksFailing", "BackendFailing a", "ChecksFailing No backend passes the health check. a: status 503")
		s.newLeader()
		s.want(3*simulatedResync, "0+2/2 ChecksFailing")
		s.setFailsOn("b", "")
		s.want(promptly, "1+1/2 Ready", "BackendPassing b", "Ready")

		s.setPeer("c", v1alpha1.ReasonNotReady)
		s.setPeer("d", v1alpha1.ReasonDraining)
		s.setPeer("e", v1alpha1.ReasonReady)
		s.want(promptly, "2+1/5 Ready")
		if got, want := backendsMetric(s.t, s.c), "web/ns/draining=1 web/ns/failing=1 web/ns/not_ready=1 web/ns/ready=2"; got != want {
			s.t.Errorf("got the series %s, want %s", got, want)
		}
		s.stop()
		s.stop = func() {}
		s.c.config.Metrics.Reset()
		if got := backendsMetric(s.t, s.c); got != "" {
			s.t.Errorf("the series %s outlast the term", got)
		}
	})
}

func TestVerdictsDoNotWaitForEnsure(t *testing.T) {
	runScenario(t, func(s *scenario) {
		answer := make(chan error)
		defer close(answer)
		s.locked(func() { s.beforeEnsure = func() error { return <-answer } })
		s.setPeer("c", v1alpha1.ReasonNotReady)
		s.want(time.Second, "1+1/2 Ready")
		s.setFailsOn("b", "")
		s.want(promptly, "2+0/2 Ready", "BackendPassing b")

		s.locked(func() { s.beforeEnsure = func() error { return errAway } })
		answer <- errAway
		s.want(time.Minute, "2+0/2 ProviderError", "ProviderError away")
		s.setFailsOn("a", "12")
		s.want(promptly, "1+1/2 ProviderError", "BackendFailing a")

		s.newLeader()
		s.want(time.Minute, "1+1/3 ProviderError")
		s.setFailsOn("b", "12")
		s.want(promptly, "0+2/3 ProviderError", "BackendFailing b")
	})
}

func TestAShortSilenceChangesNothingAndALongOneIsUnknown(t *testing.T) {
	runScenario(t, func(s *scenario) {
		s.setPeer("a", v1alpha1.ReasonLeaseExpired)
		s.want(time.Second, "1+1/2 Ready")
		s.change(func() { s.reportErr = errAway })
		s.want(1500*time.Millisecond, "1+1/2 Ready")
		checkViewsAgreeWithStatus(s.world, s.c)
		s.locked(func() { s.reportErr = nil })
		s.want(time.Minute, "1+1/2 Ready")

		s.change(func() { s.reportErr = errAway })
		s.want(time.Minute, "2+0/2 Ready ChecksUnknown", "ChecksUnknown")
		s.wantKept("ab")
		// Nothing tells the controller, so this takes a retry.
		s.locked(func() { s.reportErr = nil })
		s.want(maxAskRetryDelay+promptly, "1+1/2 Ready", "Recovered")
	})
}

func TestReportsThatKeepFailingDegradeTheBinding(t *testing.T) {
	runScenario(t, func(s *scenario) {
		s.change(func() { s.reportErr = errAway })
		s.want(time.Minute, "2+0/2 Ready ProviderDegraded", "ProviderDegraded The provider does not report the health check's verdicts: away")
		s.change(func() { s.reportErr = errors.ErrUnsupported })
		s.want(time.Second, "2+0/2 Ready", "Recovered")
	})
}

func TestABalancerThatDiesGainsNoReadyBackends(t *testing.T) {
	runScenario(t, func(s *scenario) {
		s.setFailsOn("a", "12")
		s.want(promptly, "0+2/2 ChecksFailing", "BackendFailing a", "ChecksFailing")
		s.change(func() { s.reportErr, s.beforeEnsure = errAway, func() error { return errAway } })
		s.setPeer("c", v1alpha1.ReasonNotReady)
		s.want(time.Minute, "0+2/2 ProviderError", "ProviderError away")
		checkViewsAgreeWithStatus(s.world, s.c)
		// The drain guard must not take an old verdict for a present one.
		if view, err := s.c.Backends(s.t.Context(), "ns", "web"); err != nil || view.Backends[0].Check != "" {
			s.t.Errorf("got the view %+v and the error %v, want no verdict", view, err)
		}
	})
}

func TestHostsThatKeepDisagreeingDegradeTheBinding(t *testing.T) {
	runScenario(t, func(s *scenario) {
		s.setFailsOn("a", "2")
		s.want(5*time.Second, "1+1/2 Ready")
		s.want(promptly, "1+1/2 Ready HostsDisagree", "HostsDisagree a passes the health check on 1, and fails it on 2: status 503")
		s.newLeader()
		s.want(time.Second, "1+1/2 Ready HostsDisagree")
		s.setFailsOn("a", "")
		s.want(promptly, "1+1/2 Ready", "Recovered")
	})
}

func TestOnlyAHealthCheckCostsReports(t *testing.T) {
	runScenario(t, func(s *scenario) {
		s.edit(func(spec *v1alpha1.LBBindingSpec) { spec.HealthCheck, spec.OnLivenessLoss = nil, "" })
		s.want(time.Second, "2+0/2 Ready")
		s.change(func() { s.reports = 0 })
		s.setPeer("c", v1alpha1.ReasonReady)
		s.newLeader()
		s.want(3*simulatedResync, "3+0/3 Ready")
		s.locked(func() {
			if s.reports > 0 {
				s.t.Errorf("the provider was asked for %d reports", s.reports)
			}
		})
	})
}

func TestATrustedCheckAloneDecidesOnLostPeers(t *testing.T) {
	runScenario(t, func(s *scenario) {
		s.setPeer("a", v1alpha1.ReasonLeaseExpired)
		s.setPeer("b", v1alpha1.ReasonLeaseExpired)
		s.want(time.Minute, "1+1/2 Ready")
		s.wantKept("a")
		s.newLeader()
		s.wantKept("ab")
		s.want(time.Minute, "1+1/2 Ready")
		s.change(func() { s.failsOn = map[string]string{"a": "12"} })
		s.want(promptly, "1+1/2 Ready", "BackendFailing a", "BackendPassing b")
		s.wantKept("b")

		s.change(func() { s.reportErr = errors.ErrUnsupported })
		s.want(promptly, "2+0/2 Ready ChecksUnknown", "ChecksUnknown")
		s.wantKept("ab")
	})
}

func TestACheckThatWasRefusedIsNotTrusted(t *testing.T) {
	runScenario(t, func(s *scenario) {
		s.edit(func(spec *v1alpha1.LBBindingSpec) {
			spec.HealthCheck, spec.OnLivenessLoss = nil, v1alpha1.LivenessLossRemoveBackends
		})
		s.setPeer("a", v1alpha1.ReasonLeaseExpired)
		s.want(time.Second, "1+0/2 Ready")
		s.edit(func(spec *v1alpha1.LBBindingSpec) { trustCheck(spec); spec.Algorithm = "Refused" })
		s.want(time.Second, "1+0/2 Unsupported", "Unsupported")
		s.wantKept("")
	})
}

func TestKeepingBeginsUnderANewLeaderThoughAllChecksFailed(t *testing.T) {
	runScenario(t, func(s *scenario) {
		s.edit(func(spec *v1alpha1.LBBindingSpec) { spec.OnLivenessLoss = v1alpha1.LivenessLossKeepBackends })
		s.setFailsOn("a", "12")
		s.want(time.Second, "0+2/2 ChecksFailing", "BackendFailing a", "ChecksFailing")
		s.stop()
		s.stop = func() {}
		s.setPeer("a", v1alpha1.ReasonLeaseExpired)
		s.setPeer("b", v1alpha1.ReasonLeaseExpired)
		s.newLeader()
		s.want(time.Second, "0+2/2 ChecksFailing LivenessLost", "LivenessLost")
	})
}

func TestTheViewSaysWhenItCannotTell(t *testing.T) {
	runScenario(t, func(s *scenario) {
		if _, err := s.c.Backends(s.t.Context(), "ns", "other"); !apierrors.IsNotFound(err) {
			s.t.Errorf("an unknown binding: got %v", err)
		}
		answer := make(chan error)
		s.locked(func() { s.beforeEnsure = func() error { return <-answer } })
		s.newLeader()
		time.Sleep(time.Second)
		if _, err := s.c.Backends(s.t.Context(), "ns", "web"); !apierrors.IsServiceUnavailable(err) {
			s.t.Errorf("before the term's first Ensure has returned: got %v", err)
		}
		close(answer)
		time.Sleep(time.Second)
		checkViewsAgreeWithStatus(s.world, s.c)
	})
}
