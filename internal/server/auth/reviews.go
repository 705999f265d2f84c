package auth

import (
	"context"
	"errors"
	"hash/maphash"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/time/rate"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	utilerrors "k8s.io/apimachinery/pkg/util/errors"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/apiserver/pkg/warning"
	"k8s.io/utils/lru"
)

const (
	// failedReviewRate and failedReviewBurst bound each caller's failed reviews.
	failedReviewRate  = 10
	failedReviewBurst = 100
	// concurrentReviews bounds each caller's reviews in flight. They are charged only
	// when they fail, so a caller can exceed its budget by this many.
	concurrentReviews = 32
	// newQuestionReserve is the part of the burst that repeats of a refused question cannot use.
	newQuestionReserve = 50
	// maxBudgetWait is longer than a budget takes to recover from concurrentReviews failures.
	maxBudgetWait = 5 * time.Second
	// maxWaiters is small because a waiting request occupies a priority and fairness seat that other users need.
	maxWaiters = 8

	rememberedCallers   = 1 << 12
	rememberedQuestions = 1 << 16
)

var (
	errTooManyBadTokens = errors.New("too many tokens from this address were rejected, so this one was not checked; try again in a few seconds")
	errTooManyRefusals  = errors.New("too many of this user's requests were refused, so this one was not checked; try again in a few seconds")
)

// limitTokenReviews bounds the TokenReviews that bad tokens from one address cost the host cluster.
func limitTokenReviews(delegated authenticator.Request) authenticator.Request {
	limiter := newReviewLimiter(errTooManyBadTokens)
	return authenticator.RequestFunc(func(req *http.Request) (response *authenticator.Response, ok bool, err error) {
		// These are the two headers in which k8s.io/apiserver looks for a token.
		tokens := [2]string{req.Header.Get("Authorization"), strings.Join(req.Header.Values("Sec-WebSocket-Protocol"), ",")}
		if tokens == [2]string{} {
			return delegated.AuthenticateRequest(req)
		}
		address, _, _ := net.SplitHostPort(req.RemoteAddr)
		if skipped := limiter.run(req.Context(), address, maphash.Comparable(limiter.seed, tokens), func() outcome {
			response, ok, err = delegated.AuthenticateRequest(req)
			return outcomeOf(ok, err)
		}); skipped != nil {
			// The body of a 401 never gives a reason, so send it as a warning.
			warning.AddWarning(req.Context(), "", skipped.Error())
			return nil, false, skipped
		}
		return response, ok, err
	})
}

// limitAccessReviews bounds the SubjectAccessReviews that one user's refused requests
// cost the host cluster. All anonymous callers are one user.
func limitAccessReviews(delegated authorizer.AuthorizerFunc) authorizer.AuthorizerFunc {
	limiter := newReviewLimiter(errTooManyRefusals)
	return func(ctx context.Context, a authorizer.Attributes) (decision authorizer.Decision, reason string, err error) {
		user := a.GetUser().GetName()
		request := [...]string{user, a.GetVerb(), a.GetPath(), a.GetResource(), a.GetNamespace(), a.GetName()}
		if skipped := limiter.run(ctx, user, maphash.Comparable(limiter.seed, request), func() outcome {
			decision, reason, err = delegated(ctx, a)
			return outcomeOf(decision == authorizer.DecisionAllow, err)
		}); skipped != nil {
			return authorizer.DecisionDeny, skipped.Error(), nil
		}
		return decision, reason, err
	}
}

// outcome is how a review ended.
type outcome int

const (
	passed outcome = iota
	refused
	// unanswered means that the host cluster failed, or that the client did not wait for it.
	unanswered
)

func outcomeOf(ok bool, err error) outcome {
	switch {
	case ok:
		return passed
	case isUnanswered(err):
		return unanswered
	}
	return refused
}

// isUnanswered tells whether err is a failed call to the host cluster, as opposed to a rejected token.
func isUnanswered(err error) bool {
	if all, ok := errors.AsType[utilerrors.Aggregate](err); ok {
		return slices.ContainsFunc(all.Errors(), isUnanswered)
	}
	_, network := errors.AsType[net.Error](err)
	_, status := errors.AsType[*apierrors.StatusError](err)
	return network || status || errors.Is(err, context.Canceled)
}

// reviewLimiter asks the host cluster less often about a caller whose reviews keep failing.
// A question is what one review asks: a token, or a user with a verb and an object.
// k8s.io/apiserver caches answers, but a caller can make every question a new one.
//
// Good clients may share that caller's address or user, so the last answer to a question matters:
//   - One that passed is always asked again, so a flood stops no heartbeats.
//   - A new one waits for the budget, so a client that is only too quick gets true answers.
//   - One that was refused may not use the reserve, so clients that keep retrying delay no new one.
type reviewLimiter struct {
	overLimit error
	// seed hashes questions, which can be secret and as long as a request's headers.
	seed            maphash.Seed
	passed, refused *lru.Cache

	mu      sync.Mutex
	callers *lru.Cache
}

type callerBudget struct {
	slots, waiters chan struct{}
	failures       *rate.Limiter
}

// await tells whether the caller can afford another failure, now or after a short wait.
func (b *callerBudget) await(ctx context.Context) bool {
	if b.failures.Tokens() >= 1 {
		return true
	}
	select {
	case b.waiters <- struct{}{}:
		defer func() { <-b.waiters }()
	default:
		return false
	}
	return wait.PollUntilContextTimeout(ctx, time.Second/failedReviewRate, maxBudgetWait, false, func(context.Context) (bool, error) {
		return b.failures.Tokens() >= 1, nil
	}) == nil
}

func newReviewLimiter(overLimit error) *reviewLimiter {
	return &reviewLimiter{
		overLimit: overLimit, seed: maphash.MakeSeed(),
		passed: lru.New(rememberedQuestions), refused: lru.New(rememberedQuestions), callers: lru.New(rememberedCallers),
	}
}

// run calls review, or returns why it did not.
func (l *reviewLimiter) run(ctx context.Context, caller string, question uint64, review func() outcome) error {
	if _, known := l.passed.Get(question); known {
		l.remember(question, review())
		return nil
	}
	budget := l.budgetOf(caller)
	select {
	case budget.slots <- struct{}{}:
		defer func() { <-budget.slots }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if _, known := l.refused.Get(question); known && budget.failures.Tokens() < newQuestionReserve+1 || !budget.await(ctx) {
		return l.overLimit
	}
	result := review()
	l.remember(question, result)
	// An outage is not the caller's fault, but hanging up must not make a review free.
	if result == refused || result == unanswered && ctx.Err() != nil {
		// Unlike Allow, this also counts a failure when the budget has run out meanwhile.
		budget.failures.Reserve()
	}
	return nil
}

func (l *reviewLimiter) remember(question uint64, result outcome) {
	switch result {
	case passed:
		l.passed.Add(question, nil)
		l.refused.Remove(question)
	case refused:
		l.refused.Add(question, nil)
		l.passed.Remove(question)
	}
}

func (l *reviewLimiter) budgetOf(caller string) *callerBudget {
	l.mu.Lock()
	defer l.mu.Unlock()
	if budget, ok := l.callers.Get(caller); ok {
		return budget.(*callerBudget)
	}
	budget := &callerBudget{
		slots: make(chan struct{}, concurrentReviews), waiters: make(chan struct{}, maxWaiters),
		failures: rate.NewLimiter(failedReviewRate, failedReviewBurst),
	}
	l.callers.Add(caller, budget)
	return budget
}
