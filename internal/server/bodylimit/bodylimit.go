// Package bodylimit bounds the size of request bodies, the time that they take to
// arrive, and the memory that they use together.
package bodylimit

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/endpoints/responsewriter"

	"github.com/peer-apiserver/peer-apiserver/internal/server/scheme"
)

const (
	// MaxBytes is twice the largest valid object.
	MaxBytes = 2 << 20
	// smallBodyBytes is the size up to which a body uses no budget. Nearly all real objects are smaller.
	smallBodyBytes = 16 << 10
	// largeBodyBudget is the total size of the larger bodies that may be processed at once.
	largeBodyBudget = 2 * MaxBytes
	// arrivingBodyBudget is the total received so far of the larger bodies that are still arriving.
	arrivingBodyBudget = 16 * MaxBytes
)

var errTooManyLargeBodies = apierrors.NewTooManyRequests("too many large requests at once", 1)

// WithDeadline cuts off a body that has not arrived in time. It must come before
// authentication, because net/http waits for the body of a refused request too.
func WithDeadline(handler http.Handler, timeout time.Duration) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if req.ContentLength != 0 {
			// This fails only if the connection is closed already.
			_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(timeout))
		}
		handler.ServeHTTP(w, req)
	})
}

// Read returns the whole body, or an error for the client. what names the kind of request in that error.
func Read(req *http.Request, what string, limit int64) (body []byte, err error) {
	if req.ContentLength <= limit {
		body, err = io.ReadAll(io.LimitReader(req.Body, limit+1))
	}
	switch {
	case max(req.ContentLength, int64(len(body))) > limit:
		return nil, apierrors.NewRequestEntityTooLargeError(fmt.Sprintf("a %s may have at most %d bytes", what, limit))
	case errors.Is(err, errTooManyLargeBodies):
		return nil, err
	case errors.Is(err, os.ErrDeadlineExceeded):
		return nil, &apierrors.StatusError{ErrStatus: metav1.Status{
			Status: metav1.StatusFailure, Code: http.StatusRequestTimeout, Reason: metav1.StatusReasonTimeout,
			Message: fmt.Sprintf("the body of the %s arrived too slowly", what),
		}}
	case err != nil:
		return nil, apierrors.NewBadRequest(fmt.Sprintf("cannot read the %s: %v", what, err))
	}
	return body, nil
}

// WithBudget bounds the memory that writes take. A body is decoded before it
// is validated, and one that is a long list of empty objects grows a hundredfold;
// the in-flight limit alone would admit hundreds of those.
//
// A request uses the budget from when its body has arrived until its response begins,
// so a client that sends or reads slowly cannot tie it up. Bodies that are still arriving
// are not decoded yet, and have a larger budget of their own.
func WithBudget(handler http.Handler) http.Handler {
	budget, arriving := semaphore.NewWeighted(largeBodyBudget), semaphore.NewWeighted(arrivingBodyBudget)
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if req.ContentLength == 0 {
			handler.ServeHTTP(w, req)
			return
		}
		req = req.WithContext(req.Context())
		if info, ok := request.RequestInfoFrom(req.Context()); req.Method == http.MethodGet || ok && info.Verb == "watch" {
			// Reads have no use for a body, and nothing limits how many watches could keep one in memory.
			req.Body, req.ContentLength = http.NoBody, 0
			handler.ServeHTTP(w, req)
			return
		}
		metered := &meteredBody{ReadCloser: req.Body, budget: arriving}
		req.Body = metered
		body, err := Read(req, "request", MaxBytes)
		arriving.Release(metered.charged)
		if err != nil {
			scheme.WriteError(w, req, err)
			return
		}
		req.Body = io.NopCloser(bytes.NewReader(body))
		switch size := int64(len(body)); {
		case size <= smallBodyBytes:
			handler.ServeHTTP(w, req)
		case budget.TryAcquire(size):
			release := sync.OnceFunc(func() { budget.Release(size) })
			defer release()
			handler.ServeHTTP(responsewriter.WrapForHTTP1Or2(releasingWriter{w, release}), req)
		default:
			scheme.WriteError(w, req, errTooManyLargeBodies)
		}
	})
}

// meteredBody charges a large body's bytes to a budget as they arrive.
type meteredBody struct {
	io.ReadCloser
	budget            *semaphore.Weighted
	received, charged int64
}

func (b *meteredBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if b.received += int64(n); b.received > smallBodyBytes {
		if !b.budget.TryAcquire(b.received - b.charged) {
			return n, errTooManyLargeBodies
		}
		b.charged = b.received
	}
	return n, err
}

// releasingWriter calls release when the response begins.
type releasingWriter struct {
	http.ResponseWriter
	release func()
}

func (w releasingWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w releasingWriter) WriteHeader(code int) {
	w.release()
	w.ResponseWriter.WriteHeader(code)
}
