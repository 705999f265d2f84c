package protocol

import (
	"errors"
	"net/http"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// Code says why a call did not succeed.
type Code string

// The codes. The first three refuse a spec.
const (
	CodeUnsupported   Code = v1alpha1.ReasonUnsupported
	CodeNotAllowed    Code = v1alpha1.ReasonNotAllowed
	CodeConflict      Code = v1alpha1.ReasonConflict
	CodeNotFound      Code = "NotFound"
	CodeRetry         Code = "Retry"
	CodeStale         Code = "Stale"
	CodeInvalid       Code = "Invalid"
	CodeUnimplemented Code = "Unimplemented"
	CodeFailed        Code = "Failed"
)

// Error is the body of every reply whose status is not 200.
type Error struct {
	Code    Code   `json:"code"`
	Message string `json:"message"`

	// RetryAfterSeconds is set with CodeRetry. It is the delay before the next call.
	RetryAfterSeconds int32 `json:"retryAfterSeconds,omitempty"`
	// AcceptedSpec may be set with a refusal. It is the last spec that the balancer host accepted, which
	// the balancer keeps running with.
	AcceptedSpec *provider.Spec `json:"heldSpec,omitempty"`
}

func (e *Error) Error() string { return e.Message }

// Unwrap returns what the code means in the provider contract, if anything.
func (e *Error) Unwrap() error {
	switch e.Code {
	case CodeUnsupported, CodeNotAllowed, CodeConflict:
		return &provider.RefusedError{Reason: string(e.Code), Message: e.Message}
	case CodeNotFound:
		return provider.ErrNotFound
	case CodeRetry:
		return &provider.RetryError{After: time.Duration(min(max(e.RetryAfterSeconds, 1), 300)) * time.Second, Message: e.Message}
	case CodeUnimplemented:
		return errors.ErrUnsupported
	}
	return nil
}

// HTTPStatus returns the status for the reply. It is only for logs and proxies: callers act on
// Code.
func (e *Error) HTTPStatus() int {
	switch e.Code {
	case CodeUnsupported, CodeNotAllowed, CodeConflict:
		return http.StatusUnprocessableEntity
	case CodeNotFound:
		return http.StatusNotFound
	case CodeRetry:
		return http.StatusServiceUnavailable
	case CodeStale:
		return http.StatusConflict
	case CodeInvalid:
		return http.StatusBadRequest
	case CodeUnimplemented:
		return http.StatusNotImplemented
	}
	return http.StatusInternalServerError
}

// ErrorFor converts a provider's error to a protocol error.
func ErrorFor(err error) *Error {
	if known, ok := errors.AsType[*Error](err); ok {
		return known
	}
	e := &Error{Code: CodeFailed, Message: err.Error()}
	if refused, ok := errors.AsType[*provider.RefusedError](err); ok {
		if e.Code = Code(refused.Reason); e.Code != CodeNotAllowed && e.Code != CodeConflict {
			e.Code = CodeUnsupported
		}
	} else if retry, ok := errors.AsType[*provider.RetryError](err); ok {
		e.Code, e.RetryAfterSeconds = CodeRetry, int32(retry.After/time.Second)
	} else if errors.Is(err, provider.ErrNotFound) {
		e.Code = CodeNotFound
	}
	return e
}
