package provider

import (
	"errors"
	"fmt"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// ErrNotFound is Get's answer for a balancer that does not exist.
var ErrNotFound = errors.New("load balancer not found")

// RefusedError means that a provider does not accept a spec. The binding's Accepted condition
// becomes False. The balancer keeps the last accepted spec, and still gets backend updates.
type RefusedError struct {
	// Reason is the condition's reason, such as v1alpha1.ReasonUnsupported.
	Reason string
	// Message names the setting and says what the user can do.
	Message string
}

func (e *RefusedError) Error() string { return e.Message }

// Unsupported refuses a setting that the provider cannot honour.
func Unsupported(format string, args ...any) error {
	return &RefusedError{Reason: v1alpha1.ReasonUnsupported, Message: fmt.Sprintf(format, args...)}
}

// NotAllowed refuses a setting that the provider's configuration forbids.
func NotAllowed(format string, args ...any) error {
	return &RefusedError{Reason: v1alpha1.ReasonNotAllowed, Message: fmt.Sprintf(format, args...)}
}

// Conflict refuses an address, port or name that is already in use. The call is retried,
// because it may become free.
func Conflict(format string, args ...any) error {
	return &RefusedError{Reason: v1alpha1.ReasonConflict, Message: fmt.Sprintf(format, args...)}
}

// RetryError means that the work is in progress and the call should be repeated after a delay.
// The binding's status shows Pending, not a failure.
type RetryError struct {
	// After is the delay. Zero means the backoff that follows any other error.
	After time.Duration
	// Message tells the user what is being waited for.
	Message string
}

func (e *RetryError) Error() string { return e.Message }
