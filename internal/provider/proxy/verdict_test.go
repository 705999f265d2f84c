package proxy

import (
	"testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func TestVerdicts(t *testing.T) {
	// In checks, + is a pass, and a letter is a failure with that message.
	// In verdicts, + is Passing, a letter is Failing with that message, and a dot is no change.
	for name, test := range map[string]struct {
		initial          v1alpha1.CheckVerdict
		connected        bool
		checks, verdicts string
	}{
		"a new server needs one pass":              {v1alpha1.CheckPending, false, "++", "+."},
		"a new server fails at once":               {v1alpha1.CheckPending, false, "a++", "a.+"},
		"one failure cuts no open connection":      {v1alpha1.CheckPending, true, "aaa", "..a"},
		"an added check has the failure threshold": {v1alpha1.CheckUnchecked, false, "aba", "..a"},
		"an added check passes at once":            {v1alpha1.CheckUnchecked, false, "+", "+"},
		"a pass resets the failures":               {v1alpha1.CheckPassing, false, "aa+aaa", ".....a"},
		"a failure resets the passes":              {v1alpha1.CheckPending, false, "a+a++", "a...+"},
		"the message follows a lasting cause":      {v1alpha1.CheckPending, false, "abbb", "a.b."},
		"alternating causes change nothing":        {v1alpha1.CheckPending, false, "ababab", "a....."},
	} {
		t.Run(name, func(t *testing.T) {
			results, v, got := tally{failureThreshold: 3, successThreshold: 2}, verdict{CheckVerdict: test.initial}, ""
			for _, check := range test.checks {
				result := v1alpha1.ProbeStatus{Result: v1alpha1.ProbeFailure, Message: string(check)}
				if check == '+' {
					result = v1alpha1.ProbeStatus{Result: v1alpha1.ProbeSuccess}
				}
				next := results.next(v, result, test.connected)
				switch {
				case next == v:
					got += "."
				case next.failing():
					got += next.message
				case next == verdict{CheckVerdict: v1alpha1.CheckPassing}:
					got += "+"
				}
				v = next
			}
			if got != test.verdicts {
				t.Errorf("got %s, want %s", got, test.verdicts)
			}
		})
	}
}
