package binding

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/plan"
	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/verdict"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/validation"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func at(seconds int) time.Time { return time.Unix(1e9+int64(seconds), 0) }

func healthy() *outcome {
	return &outcome{generation: 2, current: true, id: "id", applied: &plan.Applied{Plan: &plan.Plan{Backends: []provider.Backend{{Name: "a", State: provider.BackendReady, Weight: 1}}}}}
}

// summarize writes each condition as Type:Reason, with ! before one that is not True.
func summarize(conditions []metav1.Condition) string {
	var all []string
	for _, condition := range conditions {
		text := strings.TrimSuffix(condition.Type+":"+condition.Reason, ":"+condition.Type)
		if condition.Status != metav1.ConditionTrue {
			text = "!" + text
		}
		all = append(all, text)
	}
	return strings.Join(all, " ")
}

func TestConditionsFollowFromTheOutcome(t *testing.T) {
	pending := fmt.Errorf("wrapped: %w", &provider.RetryError{Message: "soon"})
	for want, change := range map[string]func(*outcome){
		"Accepted Programmed Ready":                               func(o *outcome) { o.failure = pending },
		"Accepted Programmed !Ready:NoReadyBackends":              func(o *outcome) { o.applied.Backends[0].Weight = 0 },
		"Accepted !Programmed:Pending !Ready:Pending":             func(o *outcome) { o.failure, o.current = pending, false },
		"Accepted !Programmed:ProviderError !Ready:ProviderError": func(o *outcome) { o.failure = errors.New("no") },
		"Accepted !Programmed:Deleting !Ready:Deleting":           func(o *outcome) { o.deleting = true },
		"Degraded:LivenessLost Accepted Programmed Ready":         func(o *outcome) { o.applied.Kept, o.applied.Status.Degraded = 1, "lb2" },
		"Degraded:ProviderDegraded Accepted Programmed Ready":     func(o *outcome) { o.applied.Status.Degraded = "lb2" },
		"Degraded:ChecksUnknown Accepted Programmed Ready":        func(o *outcome) { o.applied.Trusted, o.applied.Status.Degraded = 1, "lb2" },
		"Degraded:HostsDisagree Accepted Programmed Ready": func(o *outcome) {
			o.applied.Trusted, o.verdicts = 1, &verdict.Summary{Counts: v1alpha1.BackendCounts{Ready: 1}, Disagreement: "on a"}
		},
		"Accepted Programmed !Ready:ChecksFailing": func(o *outcome) { o.verdicts = &verdict.Summary{FirstFailing: "a"} },
		"Accepted Programmed !Ready:ChecksPending": func(o *outcome) { o.verdicts = &verdict.Summary{FirstFailing: "a", FirstPending: "b"} },
		"!Accepted:Conflict Stalled:Conflict !Programmed:Conflict !Ready:Conflict": func(o *outcome) {
			o.refusal = asRefusal(provider.Conflict("taken"))
		},
	} {
		o := healthy()
		change(o)
		status := o.status(&v1alpha1.LBBindingStatus{}, metav1.NewTime(at(0)))
		if got := summarize(status.Conditions); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
		if diff := cmp.Diff(status, o.status(&status, metav1.NewTime(at(9)))); diff != "" {
			t.Errorf("%s: reporting it again changed the status:\n%s", want, diff)
		}
	}
}

func TestWhateverAProviderSaysFitsInStatus(t *testing.T) {
	o, long := healthy(), strings.Repeat("é\xff", 40000)
	o.failure, o.refusal = errors.New(long), &provider.RefusedError{Reason: "not a reason", Message: long}
	o.applied.Status = provider.Status{Name: long, Degraded: long, Ingress: make([]v1alpha1.Ingress, 100)}
	for i := range 100 {
		o.applied.Status.Skipped = append(o.applied.Status.Skipped, v1alpha1.SkippedBackend{Name: fmt.Sprint("p", i/2), Message: long})
	}
	status := o.status(&v1alpha1.LBBindingStatus{}, metav1.Now())
	var internal peering.LBBinding
	if err := v1alpha1.Convert_v1alpha1_LBBindingStatus_To_peering_LBBindingStatus(&status, &internal.Status, nil); err != nil {
		t.Fatal(err)
	}
	if errs := validation.ValidateLBBindingStatusUpdate(&internal, &peering.LBBinding{}); len(errs) > 0 {
		t.Error(errs)
	}
}

func TestEventsMarkTransitionsOnly(t *testing.T) {
	var status v1alpha1.LBBindingStatus
	var before *outcome
	for _, step := range []struct {
		change func(*outcome)
		want   string
	}{
		{func(*outcome) {}, "Normal/Ready "},
		{func(o *outcome) { o.applied.Backends = append(o.applied.Backends, o.applied.Backends...) }, ""},
		{func(o *outcome) { o.failure = errors.New("one") }, "Warning/ProviderError "},
		{func(o *outcome) { o.failure = errors.New("one") }, ""},
		{func(o *outcome) { o.failure = errors.New("two") }, "Warning/ProviderError "},
		{func(o *outcome) { o.applied.Kept = 1 }, "Normal/Ready Warning/LivenessLost "},
		{func(*outcome) {}, "Normal/Recovered "},
		{func(o *outcome) { o.verdicts = &verdict.Summary{FirstPending: "a"} }, "Normal/ChecksPending "},
		{func(o *outcome) { o.verdicts = &verdict.Summary{FirstFailing: "a"} }, "Warning/ChecksFailing "},
		{func(o *outcome) { o.verdicts = &verdict.Summary{FirstFailing: "a", FirstPending: "b"} }, ""},
	} {
		o, got := healthy(), ""
		step.change(o)
		next := o.status(&status, metav1.Now())
		for _, e := range append(faultEvents(before, o, &status), statusEvents(o, &status, &next)...) {
			got += e.kind + "/" + e.reason + " "
		}
		if again := faultEvents(nil, o, &next); again != nil {
			t.Errorf("a new leader repeats %v", again)
		}
		if before, status = o, next; got != step.want {
			t.Errorf("got the events %q, want %q", got, step.want)
		}
	}
}

func TestBackoffRunsFromUnderASecondToFiveMinutes(t *testing.T) {
	var b backoff
	for i := range 100 {
		b.fail(errors.New("no"), at(0), float64(i%2))
		if delay := b.until.Sub(at(0)); delay <= 0 || delay > 300*time.Second || i == 0 && delay >= time.Second || i > 10 && delay < 200*time.Second {
			t.Fatalf("failure %d is followed by %v", i+1, delay)
		}
	}
}
