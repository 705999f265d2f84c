package verdict

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/plan"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

var start = time.Unix(1e9, 0)

// reportOf has the backends a, b and so on, with one letter for each in states: Ready, Not ready,
// Draining, weight 0, Skipped or a Ready standby (B). Their check takes 5 s. hosts has a word for each host, with one letter
// for each backend: Passing, Failing, Waiting, Unchecked or - for absent. The word ? is a host with no report.
func reportOf(states, hosts string) Report {
	applied := &plan.Applied{Plan: &plan.Plan{Spec: provider.Spec{HealthCheck: &v1alpha1.Probe{PeriodSeconds: 2, FailureThreshold: 2}}}}
	for i, state := range states {
		backend := provider.Backend{Name: string(rune('a' + i)), State: provider.BackendReady, Weight: 1}
		switch state {
		case 'N':
			backend.State = provider.BackendNotReady
		case 'D':
			backend.State = provider.BackendDraining
		case '0':
			backend.Weight = 0
		case 'B':
			backend.Standby, applied.Spec.BackupSelector = true, &metav1.LabelSelector{}
		case 'S':
			applied.Status.Skipped = append(applied.Status.Skipped, v1alpha1.SkippedBackend{Name: backend.Name})
		}
		applied.Backends = append(applied.Backends, backend)
	}
	r := Report{Applied: applied, Sent: applied.Backends, Err: map[string]error{"error": errors.New("away"), "unsupported": errors.ErrUnsupported}[hosts]}
	for n, word := range strings.Split(hosts, ",") {
		host := provider.HostReport{Host: fmt.Sprint("lb", n+1)}
		if word == "?" {
			host.Unknown = "away"
		}
		for i, letter := range word {
			if check := (map[rune]v1alpha1.CheckVerdict{'P': "Passing", 'F': "Failing", 'W': "Pending", 'U': "Unchecked"})[letter]; check != "" {
				host.Backends = append(host.Backends, provider.BackendReport{Name: string(rune('a' + i)), Check: check})
			}
		}
		r.Hosts = append(r.Hosts, host)
	}
	return r
}

// describe writes ready+failing/total, the first failing (!) and pending (?) backends, the changes, and when to ask again.
func describe(r Result) string {
	var words []string
	add := func(when bool, word string) {
		if when {
			words = append(words, word)
		}
	}
	add(r.Hold, "hold")
	add(!r.Hold && r.Summary == nil, "unknown")
	if r.Silence != nil && r.Silence.Last != nil {
		add(true, fmt.Sprintf("last=%d+%d", r.Silence.Last.Counts.Ready, r.Silence.Last.Counts.Failing))
	}
	if s := r.Summary; s != nil {
		add(true, fmt.Sprintf("%d+%d/%d", s.Counts.Ready, s.Counts.Failing, s.Counts.Total))
		add(s.FirstFailing != "", "!"+s.FirstFailing)
		add(s.FirstPending != "", "?"+s.FirstPending)
		add(s.Disagreement != "", "disagree")
		add(s.AllFailing != "", "all-failing")
	}
	for _, change := range r.Changes {
		add(true, change.Backend+":"+string(change.Check))
	}
	add(!r.AskAgain.IsZero(), "again@"+r.AskAgain.Sub(start).String())
	return strings.Join(words, " ")
}

// Each step is "time states hosts want".
func TestJudge(t *testing.T) {
	failing := v1alpha1.LBBindingStatus{Backends: &v1alpha1.BackendCounts{Failing: 1}}
	disagreeing := v1alpha1.LBBindingStatus{Conditions: []metav1.Condition{{Type: v1alpha1.ConditionDegraded, Reason: v1alpha1.ReasonHostsDisagree}}}
	for name, test := range map[string]struct {
		stored v1alpha1.LBBindingStatus
		steps  []string
	}{
		"a switchover":              {steps: []string{"0s RR PF 1+1/2 !b b:Failing", "1s RR FF 0+2/2 !a a:Failing", "2s RR FP 1+1/2 !a b:Passing", "3s RR FP 1+1/2 !a"}},
		"only Ready backends count": {steps: []string{"0s RND0S UFFFF 1+1/4 d:Failing", "1s RND0S PPPPP 1+0/4 d:Passing"}},
		"one host is enough":        {steps: []string{"0s RR PW,WP 2+0/2", "1s RR F-,?,FF 0+2/2 !a a:Failing b:Failing", "2s RR FF,FW 0+1/2 !a ?b"}},
		"a new backend":             {steps: []string{"0s R P 1+0/1", "1s RR P- 1+0/2 ?b", "2s RR PW 1+0/2 ?b", "3s RR PP 2+0/2"}},
		"first checks":              {steps: []string{"0s R W hold again@500ms", "499ms R W hold again@500ms", "500ms R W 0+0/1 ?a"}},
		"a host restarts":           {steps: []string{"0s R F 0+1/1 !a a:Failing", "1s R W 0+0/1 ?a", "2s R F 0+1/1 !a"}},
		"a peer starts and stops":   {steps: []string{"0s N F 0+0/1", "1s R P 1+0/1", "2s D F 0+0/1", "3s R P 1+0/1"}},
		"a peer crashes":            {steps: []string{"0s R P 1+0/1", "1s N F 0+0/1 a:Failing", "2s R F 0+1/1 !a"}},
		"a short silence":           {steps: []string{"0s R P 1+0/1", "1s R error hold again@3s", "2s R P 1+0/1", "3s R ?,? hold again@5s"}},
		"a long silence": {steps: []string{
			"0s R F 0+1/1 !a a:Failing", "1s R ? hold again@3s", "3s R error unknown last=0+1", "4s R ? unknown last=0+1", "5s R F 0+1/1 !a"}},
		"no reports at all": {steps: []string{"0s R unsupported unknown", "1s R error unknown"}},
		"hosts disagree": {steps: []string{
			"0s RR PP,FP 2+0/2 again@5s", "4s RR PF,FP 2+0/2 again@5s", "5s RR PF,FP 2+0/2 disagree", "6s RR PF,PP 2+0/2 again@9s", "7s RR PP,PP 2+0/2"}},
		"no disagreement":                    {steps: []string{"0s RRN PPP,W-F,? 2+0/3"}},
		"a new leader finds a disagreement":  {disagreeing, []string{"0s R P,F 1+0/1 disagree", "1s R P,P 1+0/1", "2s R P,F 1+0/1 again@7s"}},
		"a new leader finds failing ones":    {failing, []string{"0s RR PF 1+1/2 !b", "1s RR FP 1+1/2 !a a:Failing b:Passing"}},
		"a restarted proxy finds them again": {failing, []string{"0s RR WW hold again@500ms", "1ms RR PF 1+1/2 !b", "1s RRR PFF 1+2/3 !b c:Failing"}},
	} {
		t.Run(name, func(t *testing.T) {
			tracker := NewTracker(&test.stored)
			for _, step := range test.steps {
				fields := strings.SplitN(step, " ", 4)
				since, err := time.ParseDuration(fields[0])
				if err != nil {
					t.Fatal(err)
				}
				if got := describe(tracker.Judge(reportOf(fields[1], fields[2]), start.Add(since))); got != fields[3] {
					t.Fatalf("%q gave %q", step, got)
				}
			}
		})
	}
}

// Each step is "states hosts want".
func TestADefaultCheckThatAdmitsNoNodeCountsAllAsReady(t *testing.T) {
	degraded := v1alpha1.LBBindingStatus{Conditions: []metav1.Condition{{Type: v1alpha1.ConditionDegraded, Reason: v1alpha1.ReasonAllNodesFailing}}}
	for name, test := range map[string]struct {
		stored v1alpha1.LBBindingStatus
		steps  []string
	}{
		"one by one":          {steps: []string{"RR PF 1+1/2 !b b:Failing", "RR FF 2+2/2 !a all-failing a:Failing", "RR FP 1+1/2 !a b:Passing"}},
		"a new Service":       {steps: []string{"RR WW hold again@500ms", "RR FW 2+1/2 !a ?b a:Failing", "RR FF 2+2/2 !a all-failing b:Failing"}},
		"the check is added":  {steps: []string{"RR UU 2+0/2", "RR FU 1+1/2 !a a:Failing", "RR FF 2+2/2 !a all-failing b:Failing"}},
		"a Node joins":        {steps: []string{"R F 1+1/1 !a all-failing a:Failing", "RR FW 2+1/2 !a ?b all-failing"}},
		"a duplicate passes":  {steps: []string{"R0 FP 1+1/2 !a all-failing a:Failing"}},
		"no Node":             {steps: []string{"S - 0+0/0"}},
		"a new leader's view": {degraded, []string{"RR FW hold a:Failing again@500ms", "RR FW 2+1/2 !a ?b all-failing"}},
	} {
		tracker := NewTracker(&test.stored)
		for second, step := range test.steps {
			fields := strings.SplitN(step, " ", 3)
			report := reportOf(fields[0], fields[1])
			report.Applied.Spec.Service = &v1alpha1.ServiceOrigin{DefaultHealthCheck: true}
			if got := describe(tracker.Judge(report, start.Add(time.Duration(second)*time.Second))); got != fields[2] {
				t.Errorf("%s: %q gave %q", name, step, got)
			}
		}
	}
}

func TestABackendThatTheNextPlanHasRemovedIsNotPending(t *testing.T) {
	var tracker Tracker
	tracker.Judge(reportOf("R", "P"), start)
	overtaken := reportOf("R", "-P")
	overtaken.Sent = []provider.Backend{{Name: "b"}}
	if got := describe(tracker.Judge(overtaken, start)); got != "1+0/1" {
		t.Errorf("got %s", got)
	}
}

func TestRandomReportsCountOnlyWhatSomeHostAdmits(t *testing.T) {
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 0))
		word := func(letters string) (word string) {
			for range 4 {
				word += string(letters[random.IntN(len(letters))])
			}
			return word
		}
		var tracker Tracker
		announcedFailing := map[string]bool{}
		for second := range 50 {
			states, one, two := word("RRRND0"), word("PFFWU-"), word("PFFWU-")
			result := tracker.Judge(reportOf(states, one+",?,"+two), start.Add(time.Duration(second)*time.Second))
			for _, change := range result.Changes {
				if announcedFailing[change.Backend] == change.Fails() {
					t.Fatalf("seed %d: %+v is no change", seed, change)
				}
				announcedFailing[change.Backend] = change.Fails()
			}
			var ready int32
			for i := range states {
				if states[i] == 'R' && strings.ContainsAny(one[i:i+1]+two[i:i+1], "PU") {
					ready++
				}
			}
			if s := result.Summary; !result.Hold && (s.Counts.Ready != ready || ready+s.Counts.Failing+s.Counts.Draining > s.Counts.Total) {
				t.Fatalf("seed %d: %s on %s and %s gave %+v", seed, states, one, two, s.Counts)
			}
		}
	}
}

func TestAStandbyIsReadyOnlyWhileItGetsConnections(t *testing.T) {
	for _, test := range []struct {
		states, hosts    string
		ready, unchecked int32
	}{
		{"RB", "PP", 1, 1},
		{"RRB", "PFP", 1, 2},
		{"RBB", "FPP", 2, 1},
		{"RBB", "WPF", 1, 1},
		{"RB", "FF", 0, 1},
		{"NBB", "PPP", 2, 2},
		{"0BB", "PPP", 2, 2},
		{"SBB", "-PP", 2, 2},
		{"RB", "PP,FP", 2, 1},
		{"RB", "PP,FF", 1, 1},
		{"RRB", "PFP,FPP", 2, 2},
		{"RB", "?,PP", 1, 1},
	} {
		r := reportOf(test.states, test.hosts)
		if got := summarize(r.Applied, Merge(r.Hosts)).Counts.Ready; got != test.ready {
			t.Errorf("%s with the verdicts %s has %d ready, want %d", test.states, test.hosts, got, test.ready)
		}
		if got := r.Applied.Counts().Ready; got != test.unchecked {
			t.Errorf("%s with no check has %d ready, want %d", test.states, got, test.unchecked)
		}
	}
}
