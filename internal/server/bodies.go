package server

import (
	"bytes"
	"fmt"
	"io"
	"net/http"

	"golang.org/x/sync/semaphore"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/endpoints/handlers/responsewriters"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	// maxRequestBytes is twice the largest valid object.
	maxRequestBytes = 2 << 20
	// smallBodyBytes is more than nearly all real objects have.
	smallBodyBytes = 16 << 10
	// largeBodyBudget is for all larger bodies at once.
	largeBodyBudget = 2 * maxRequestBytes
)

// withBodyBudget bounds the memory that writes take. A body is decoded before it
// is validated, and one that is a long list of empty objects grows a hundredfold;
// the in-flight limit alone would admit hundreds of those.
func withBodyBudget(handler http.Handler) http.Handler {
	budget := semaphore.NewWeighted(largeBodyBudget)
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		refuse := func(err error) { responsewriters.ErrorNegotiated(err, codecs, v1alpha1.SchemeGroupVersion, w, req) }
		size := req.ContentLength
		if size < 0 {
			start, err := io.ReadAll(io.LimitReader(req.Body, smallBodyBytes+1))
			if err != nil {
				refuse(apierrors.NewBadRequest("cannot read the request: " + err.Error()))
				return
			}
			if size = int64(len(start)); size > smallBodyBytes {
				size = maxRequestBytes
			}
			req = req.WithContext(req.Context())
			req.Body = io.NopCloser(io.MultiReader(bytes.NewReader(start), req.Body))
		}
		switch {
		case size <= smallBodyBytes:
			handler.ServeHTTP(w, req)
		case size > maxRequestBytes:
			refuse(apierrors.NewRequestEntityTooLargeError(fmt.Sprintf("a request may have at most %d bytes", maxRequestBytes)))
		case budget.TryAcquire(size):
			defer budget.Release(size)
			handler.ServeHTTP(w, req)
		default:
			refuse(apierrors.NewTooManyRequests("too many large requests at once", 1))
		}
	})
}
