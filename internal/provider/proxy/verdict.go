package proxy

import "github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"

// verdict is what a server's checks add up to.
type verdict struct {
	v1alpha1.CheckVerdict
	// message says why the check fails.
	message string
}

func (v verdict) failing() bool { return v.CheckVerdict == v1alpha1.CheckFailing }
func (v verdict) pending() bool { return v.CheckVerdict == v1alpha1.CheckPending }

// admits reports whether the server may have new connections.
func (v verdict) admits() bool {
	return v.CheckVerdict == v1alpha1.CheckPassing || v.CheckVerdict == v1alpha1.CheckUnchecked
}

// tally counts the results of one running check.
type tally struct {
	failureThreshold, successThreshold int32

	// passes and failures are those in a row.
	passes, failures int64
	lastMessage      string
}

// next counts a result, and returns the verdict that follows v. connected says that the server has open connections.
func (t *tally) next(v verdict, result v1alpha1.ProbeStatus, connected bool) verdict {
	repeated := result.Message == t.lastMessage
	t.lastMessage = result.Message

	if result.Result == v1alpha1.ProbeSuccess {
		t.passes, t.failures = t.passes+1, 0
		// A server that has not failed needs one pass, or a restarted proxy would refuse everyone for several periods.
		if v.failing() && t.passes < int64(t.successThreshold) {
			return v
		}
		return verdict{CheckVerdict: v1alpha1.CheckPassing}
	}

	t.passes, t.failures = 0, t.failures+1
	var decided bool
	switch {
	case v.failing():
		// A cause that alternates must not rewrite the binding's status at every check.
		decided = repeated
	case v.pending() && !connected:
		// There is no traffic for the threshold to protect.
		decided = true
	default:
		decided = t.failures >= int64(t.failureThreshold)
	}
	if decided {
		return verdict{v1alpha1.CheckFailing, result.Message}
	}
	return v
}
