package verdict

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/membership"
	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/plan"
	"github.com/peer-apiserver/peer-apiserver/internal/probe"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	// silenceGrace is how long status stays as it is when reports stop. Without it, one
	// lost report would show failing backends as ready for a moment.
	silenceGrace = 2 * time.Second
	// firstChecksGrace is how long the first status of a term waits for first checks. They are
	// tried at once, so a new binding or a restarted proxy seldom needs to show ChecksPending.
	firstChecksGrace = 500 * time.Millisecond
)

// alreadyFailing stands for a verdict that the last leader may have announced as failing.
const alreadyFailing v1alpha1.CheckVerdict = "?"

// Tracker follows the reports on one balancer through a term.
type Tracker struct {
	// storedFailing and storedDisagreement are what the last leader left in status. The first report uses them up.
	storedFailing, storedDisagreement bool
	// firstReport is when the first report came, and silentSince when reports stopped, or zero.
	firstReport, silentSince time.Time
	// settled means that some result was not Hold, and unknown that the last one had no Summary.
	settled, unknown bool
	// allFailed says that the last report, or the last leader, found that every Node fails the default check.
	allFailed bool

	last map[string]Verdict
	// announced has, by backend, the last verdict that events have told of or taken for granted.
	announced map[string]v1alpha1.CheckVerdict
	// disputedSince has the backends that pass on one host and fail on another.
	disputedSince map[string]time.Time
}

// NewTracker picks up from the status that earlier leaders wrote.
func NewTracker(status *v1alpha1.LBBindingStatus) Tracker {
	degraded := meta.FindStatusCondition(status.Conditions, v1alpha1.ConditionDegraded)
	return Tracker{
		storedFailing:      status.Backends != nil && status.Backends.Failing > 0,
		storedDisagreement: degraded != nil && degraded.Reason == v1alpha1.ReasonHostsDisagree,
		allFailed:          degraded != nil && degraded.Reason == v1alpha1.ReasonAllNodesFailing,
	}
}

// Report is a provider's answer to ReportBackends.
type Report struct {
	Hosts []provider.HostReport
	Err   error
	// Applied is a plan with a health check, which the provider had accepted before it was asked.
	Applied *plan.Applied
	// Sent has the backends of the newest plan, which may have reached the balancer since.
	Sent []provider.Backend
}

// Result is what follows from a report.
type Result struct {
	// Hold means that status should stay as it is for now.
	Hold bool
	// Summary is nil if the verdicts are unknown. Silence is then set, unless the provider never reports.
	Summary *Summary
	Silence *Silence
	// Changes are the backends that have begun to fail, or pass again.
	Changes []Change
	// AskAgain, unless it is zero, is when the same report would give another result.
	AskAgain time.Time
}

// Silence is what is known while no balancer host reports. It is immutable.
type Silence struct {
	// Err is nil if the provider answered, but had no report from any host.
	Err error
	// Last is what the last report means for the plan. It is nil if there has been none.
	Last *Summary
}

// Change is a backend's new verdict.
type Change struct {
	Backend string
	Verdict
}

// Judge takes the next report.
func (t *Tracker) Judge(r Report, now time.Time) Result {
	verdicts := Merge(r.Hosts)
	if r.Err != nil || verdicts == nil {
		return t.noReport(r, now)
	}
	for backend := range r.Applied.Usable() {
		// The next plan has removed the backend, and will be judged in a moment. It is not waiting for a first check.
		if verdicts[backend.Name].Check == "" {
			if _, stays := membership.IndexOf(r.Sent, backend.Name); !stays {
				verdicts[backend.Name] = t.last[backend.Name]
			}
		}
	}
	result := Result{Summary: summarize(r.Applied, verdicts), Changes: t.changes(r.Applied, verdicts)}
	result.Summary.Disagreement, result.AskAgain = t.disagreement(r.Applied, verdicts, now)
	result.Summary.AllFailing = t.allFailing(result.Summary)
	t.last, t.firstReport, t.silentSince = verdicts, cmp.Or(t.firstReport, now), time.Time{}
	t.storedFailing, t.storedDisagreement, t.unknown = false, false, false

	if until := t.firstReport.Add(firstChecksGrace); !t.settled && result.Summary.FirstPending != "" && now.Before(until) {
		return Result{Hold: true, Changes: result.Changes, AskAgain: until}
	}
	t.settled = true
	return result
}

func (t *Tracker) noReport(r Report, now time.Time) Result {
	unsupported := errors.Is(r.Err, errors.ErrUnsupported)
	t.silentSince = cmp.Or(t.silentSince, now)
	if until := t.silentSince.Add(silenceGrace); now.Before(until) && !t.unknown && !unsupported {
		return Result{Hold: true, AskAgain: until}
	}
	t.settled, t.unknown, t.storedDisagreement, t.disputedSince = true, true, false, nil
	if unsupported {
		return Result{}
	}
	silence := &Silence{Err: r.Err}
	if t.last != nil {
		silence.Last = summarize(r.Applied, t.last)
	}
	return Result{Silence: silence}
}

// allFailing describes a balancer that fails open because its backends fail, and not just until their first verdicts.
func (t *Tracker) allFailing(s *Summary) string {
	// A Node that joins meanwhile does not hide the fault.
	if t.allFailed = s.FailingOpen && s.FirstFailing != "" && (s.FirstPending == "" || t.allFailed); !t.allFailed {
		return ""
	}
	return fmt.Sprintf("No Node passes the default health check, so all of them get traffic. %s: %s. "+
		"Let the balancer hosts reach kube-proxy's port, or set the Service's annotation %s.",
		s.FirstFailing, s.Backends[s.FirstFailing].Error, v1alpha1.AnnotationHealthCheck)
}

// changes returns the verdicts that are worth an event.
func (t *Tracker) changes(applied *plan.Applied, verdicts map[string]Verdict) (changes []Change) {
	announced := make(map[string]v1alpha1.CheckVerdict, len(applied.Backends))
	for backend := range applied.Usable() {
		v, was := verdicts[backend.Name], t.announced[backend.Name]
		ready := backend.State == provider.BackendReady
		if t.storedFailing && ready {
			// Status has only the number of failing backends, so any of them may be one.
			was = alreadyFailing
		}
		is := was
		switch {
		case v.Check == v1alpha1.CheckPassing:
			is = v.Check
		case v.Fails() && (ready || was != "" && backend.State != provider.BackendDraining):
			// A backend that has yet to start, or is leaving, is expected to fail.
			is = v.Check
		}
		if is != was && was != alreadyFailing && (v.Fails() || was == v1alpha1.CheckFailing) {
			changes = append(changes, Change{backend.Name, v})
		}
		announced[backend.Name] = is
	}
	t.announced = announced
	return changes
}

// disagreement describes the first Ready backend on which hosts have disagreed for longer
// than a check takes. If there is none, it returns when there would be one, or zero.
func (t *Tracker) disagreement(applied *plan.Applied, verdicts map[string]Verdict, now time.Time) (message string, due time.Time) {
	limit, disputed := checkDuration(applied.Spec.EffectiveHealthCheck()), map[string]time.Time{}
	for backend := range applied.Usable() {
		v := verdicts[backend.Name]
		if backend.State != provider.BackendReady || v.passesOn == nil || v.failsOn == nil {
			continue
		}
		since := cmp.Or(t.disputedSince[backend.Name], now)
		if t.storedDisagreement {
			since = now.Add(-limit)
		}
		disputed[backend.Name] = since
		if at := since.Add(limit); !now.Before(at) && message == "" {
			message = fmt.Sprintf("%s passes the health check on %s, and fails it on %s: %s", backend.Name, *v.passesOn, *v.failsOn, v.Error)
		} else if due.IsZero() || at.Before(due) {
			due = at
		}
	}
	if t.disputedSince = disputed; message != "" {
		return message, time.Time{}
	}
	return "", due
}

// checkDuration is the longest that a check takes to follow a change in a backend.
func checkDuration(check *v1alpha1.Probe) time.Duration {
	timeout := time.Duration(cmp.Or(check.TimeoutSeconds, probe.DefaultTimeoutSeconds)) * time.Second
	period := time.Duration(cmp.Or(check.PeriodSeconds, probe.DefaultPeriodSeconds)) * time.Second
	threshold := max(cmp.Or(check.FailureThreshold, probe.DefaultFailureThreshold), check.SuccessThreshold)
	return max(period, timeout)*time.Duration(threshold) + timeout
}
