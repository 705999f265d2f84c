package remote

// This file asks the hosts what they see of a balancer's backends.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net/http"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// maxConnections is low enough for the counts of all hosts to be added up in an int32.
const maxConnections = math.MaxInt32 / maxHosts

var (
	errBehind     = errors.New("it has not applied the latest change")
	errNoReports  = errors.New("it does not report on backends; upgrade it")
	errNoBalancer = errors.New("it does not have this balancer")

	// The empty verdict is that of a backend which is no longer listed.
	verdicts = []v1alpha1.CheckVerdict{"", v1alpha1.CheckPassing, v1alpha1.CheckUnchecked, v1alpha1.CheckPending, v1alpha1.CheckFailing}
)

// ReportBackends returns one report for each host, in order, but for a drained one that gives none. Once a host has
// answered, it waits only the grace period for the others. It returns ErrNotFound if every host does.
func (p *Provider) ReportBackends(ctx context.Context, ref provider.Ref) ([]provider.HostReport, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	hosts, err := p.hostsInService()
	if err != nil {
		return nil, cmp.Or(unlessNoHosts(err), provider.ErrNotFound)
	}
	calls := make([]*pendingReply[hostAnswer], len(hosts))
	for i, h := range hosts {
		calls[i] = h.askForReport(ref)
	}
	_, _ = gather(ctx, calls)

	var reports []provider.HostReport
	absent := 0
	someUndrained := slices.ContainsFunc(hosts, func(h *balancerHost) bool { return !h.drained.Load() })
	for _, c := range calls {
		answer, err := c.host.answerOf(ref, c)
		if err == nil {
			reports = append(reports, provider.HostReport{Host: c.host.name, Backends: answer.backends})
		} else if !someUndrained || !c.host.drained.Load() {
			reports = append(reports, provider.HostReport{Host: c.host.name, Unknown: err.Error()})
		}
		if errors.Is(err, errNoBalancer) {
			absent++
		}
	}
	if absent == len(calls) {
		return nil, provider.ErrNotFound
	}
	return reports, nil
}

// hostAnswer is a host's report of one balancer.
type hostAnswer struct {
	backends []provider.BackendReport
	// applied is the number of the last change that the host had applied when it was asked.
	applied int
	arrived time.Time
}

// askForReport starts a call, unless the answer could not be trusted. The call may outlast
// ReportBackends, so that a slow host is heard in the end.
func (h *balancerHost) askForReport(ref provider.Ref) *pendingReply[hostAnswer] {
	call := newPendingReply[hostAnswer](h)
	applied, err := h.readyToReport(ref.ID)
	if err != nil {
		call.err = err
		close(call.done)
		return call
	}
	go func() {
		ctx, cancel := h.callContext()
		defer cancel()
		ctx, stop := context.WithTimeoutCause(ctx, pingTimeout, errPingTimeout)
		defer stop()
		reply, err := post[protocol.BackendsReply](ctx, h.client, protocol.PathBackends, ref)
		var backends []provider.BackendReport
		if err == nil {
			backends, err = checkReports(reply.Backends)
		}
		h.recordReport(ref.ID, applied, err)
		call.finish(hostAnswer{backends: backends, applied: applied, arrived: time.Now()}, err)
	}()
	return call
}

// answerOf returns the call's answer. If that is late, it makes do with one that has only just
// arrived, and tells the watcher later if the call's own answer differs. Without that stand-in, a
// host that is always slower than the grace period would never be heard, and be asked for ever.
func (h *balancerHost) answerOf(ref provider.Ref, call *pendingReply[hostAnswer]) (hostAnswer, error) {
	if call.finished() {
		return call.value, explainReportError(call.err)
	}
	standIn, err := h.recentLateAnswer(ref.ID)
	go func() {
		<-call.done
		differs := (err == nil) != (call.err == nil) || !sameVerdicts(standIn.backends, call.value.backends)
		h.recordLateAnswer(ref.ID, call.value, differs)
	}()
	return hostAnswer{backends: slices.Clone(standIn.backends)}, err
}

func sameVerdicts(a, b []provider.BackendReport) bool {
	return slices.EqualFunc(a, b, func(a, b provider.BackendReport) bool { return a.Name == b.Name && a.Check == b.Check })
}

// explainReportError words the usual failures for the user.
func explainReportError(err error) error {
	switch {
	case lacksCall(err):
		return errNoReports
	case errors.Is(err, provider.ErrNotFound):
		return errNoBalancer
	}
	return err
}

// lacksCall reports whether a host has no such call. A plug-in may leave that to its HTTP library.
func lacksCall(err error) bool {
	if reply, ok := errors.AsType[*foreignReply](err); ok {
		return slices.Contains([]int{http.StatusNotFound, http.StatusMethodNotAllowed, http.StatusNotImplemented}, reply.status)
	}
	return errors.Is(err, errors.ErrUnsupported)
}

// checkReports sorts a host's reports and sanitizes their texts. It refuses all if one makes no sense.
func checkReports(reports []provider.BackendReport) ([]provider.BackendReport, error) {
	slices.SortFunc(reports, func(a, b provider.BackendReport) int { return cmp.Compare(a.Name, b.Name) })
	for i, r := range reports {
		switch {
		case len(validation.IsDNS1123Subdomain(r.Name)) > 0:
			return nil, fmt.Errorf("its report has a backend with the bad name %.64q", r.Name)
		case i > 0 && r.Name == reports[i-1].Name:
			return nil, fmt.Errorf("its report has backend %s twice", r.Name)
		case !slices.Contains(verdicts, r.Check):
			return nil, fmt.Errorf("its report gives backend %s the unknown verdict %.64q", r.Name, r.Check)
		case r.Connections < 0 || r.Connections > maxConnections:
			return nil, fmt.Errorf("its report gives backend %s an impossible number of connections", r.Name)
		}
		reports[i].Message = sanitize(r.Message)
	}
	return reports, nil
}
