package probe

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func TestOnlyASteadyNewCauseIsReported(t *testing.T) {
	// Each letter is a check that fails with that message, and a dot one that passes.
	// A cause is steady at its third check in a row, and three results in a row change the verdict.
	for checks, want := range map[string]string{
		"aaaaaaaa":     "a",
		"aabbbbbb":     "ab",
		"aabbaaaa":     "a",
		"abcdefgh":     "a",
		"aabb.bb.":     "a",
		"aa..aa..":     "a",
		"aabbb...ccdd": "ab.d",
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			left := checks
			prober := NewFunc(&v1alpha1.Probe{FailureThreshold: 3, SuccessThreshold: 3}, time.Second, "", func(context.Context) error {
				if left == "" {
					cancel()
					return nil
				}
				result := left[:1]
				if left = left[1:]; result == "." {
					return nil
				}
				return errors.New(result)
			})
			var got string
			prober.RunWithCauses(ctx, 1500*time.Millisecond, func(status v1alpha1.ProbeStatus) {
				if status.Result == v1alpha1.ProbeSuccess {
					got += "."
				}
				got += strings.TrimPrefix(status.Message, ": ")
			})
			if got != want {
				t.Errorf("checks %s were reported as %q, want %q", checks, got, want)
			}
		})
	}
}
