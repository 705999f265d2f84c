package discovery

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/bounds"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

type timing struct {
	checkPeriod, checkTimeout time.Duration
	// retryRefused spaces out writes that the server has refused.
	retryRefused time.Duration
}

// A frozen member is found within the period plus the timeout, and a dead one
// within two periods. One long wait does that with fewer false alarms than
// several short ones.
var defaultTiming = timing{checkPeriod: 500 * time.Millisecond, checkTimeout: 1500 * time.Millisecond, retryRefused: 5 * time.Second}

const messageInterval = 30 * time.Second

// tracker checks one member and keeps its object up to date. Each has its own
// goroutine, so a member that hangs delays no other.
type tracker struct {
	member     Member
	checker    Checker
	store      *store
	timing     timing
	anyHealthy *atomic.Bool
	stop       func()

	// verdict is nil before the first check has ended.
	verdict     atomic.Pointer[v1alpha1.ProbeStatus]
	verdictTime time.Time
	failedLast  bool
	version     string
	nextWrite   time.Time
	writeFailed notice
}

func (t *tracker) run(ctx context.Context) {
	defer t.checker.Close()
	wait.NonSlidingUntilWithContext(ctx, func(ctx context.Context) {
		t.check(ctx)
		if ctx.Err() == nil && !time.Now().Before(t.nextWrite) {
			t.publish(ctx)
		}
	}, t.timing.checkPeriod)
}

func (t *tracker) check(ctx context.Context) {
	checkCtx, cancel := context.WithTimeout(ctx, t.timing.checkTimeout)
	defer cancel()
	version, err := t.checker.Check(checkCtx)
	if ctx.Err() != nil {
		return
	}
	if version != "" {
		t.version = printable(version, bounds.Version)
	}

	// The other end may give up on the deadline just before the context does.
	deadline, _ := checkCtx.Deadline()
	timedOut := time.Until(deadline) < t.timing.checkTimeout/20
	verdict := v1alpha1.ProbeStatus{Result: v1alpha1.ProbeSuccess}
	switch {
	case t.member.NotReady != "":
		verdict = failure(t.member.NotReady)
	case err == nil:
		t.anyHealthy.Store(true)
	case timedOut:
		verdict = v1alpha1.ProbeStatus{Result: v1alpha1.ProbeUnreachable, Message: fmt.Sprintf("no answer within %v", t.timing.checkTimeout)}
	case errors.Is(err, syscall.EHOSTUNREACH), errors.Is(err, syscall.ENETUNREACH):
		verdict = v1alpha1.ProbeStatus{Result: v1alpha1.ProbeUnreachable, Message: "no route to it"}
	default:
		verdict = failure(err.Error())
	}

	// One bad answer is forgiven: a hiccup in etcd fails every member's check at once.
	last := t.verdict.Load()
	forgiven := err != nil && !timedOut && !t.failedLast && last != nil && last.Result == v1alpha1.ProbeSuccess
	t.failedLast = err != nil
	// A new message alone waits its turn, since it may differ at every check.
	news := last == nil || last.Result != verdict.Result || (*last != verdict && time.Since(t.verdictTime) > messageInterval)
	if news && !forgiven {
		t.verdict.Store(&verdict)
		t.verdictTime = time.Now()
		klog.FromContext(ctx).V(2).Info("Member checked", "result", verdict.Result, "message", verdict.Message)
	}
}

func (t *tracker) publish(ctx context.Context) {
	err := t.store.publish(ctx, t.member, t.version, *t.verdict.Load())
	if apierrors.IsConflict(err) {
		// The cache is behind, and will not be at the next check.
		return
	}
	t.writeFailed.report(ctx, err, "Cannot publish the member; trying again in the background")
	if apierrors.IsInvalid(err) || apierrors.IsForbidden(err) || apierrors.IsNotFound(err) || errors.Is(err, errNameTaken) {
		// Only while there is no object: one that exists must not hide a death.
		if _, err := t.store.lister.Get(t.member.Name); err != nil {
			t.nextWrite = time.Now().Add(t.timing.retryRefused)
		}
	}
}

func failure(message string) v1alpha1.ProbeStatus {
	return v1alpha1.ProbeStatus{Result: v1alpha1.ProbeFailure, Message: printable(message, bounds.Message)}
}

// printable makes a member's words fit a field that is shown in terminals.
func printable(text string, limit int) string {
	text = strings.Map(func(r rune) rune {
		if r < ' ' || r > '~' {
			return '?'
		}
		return r
	}, text)
	return text[:min(len(text), limit)]
}
