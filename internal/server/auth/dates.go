package auth

import (
	"encoding/json"
	"net/http"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apiserver/pkg/endpoints/responsewriter"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
)

// miscellaneousWarning is the only code of a Warning header that Kubernetes clients show.
const miscellaneousWarning = 299

// WithCertificateDates adds the reason to a 401 if the client's certificate has expired
// or is not valid yet. k8s.io/apiserver says only "Unauthorized". It refuses nothing
// itself: the client may have a token too, and refusals must be audited.
func WithCertificateDates(chain http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if req.TLS != nil && len(req.TLS.PeerCertificates) > 0 {
			if problem := pki.CheckDates(req.TLS.PeerCertificates[0], time.Now()); problem != nil {
				w = responsewriter.WrapForHTTP1Or2(&explainedRefusal{ResponseWriter: w, cause: problem.Error()})
			}
		}
		chain.ServeHTTP(w, req)
	})
}

// explainedRefusal replaces the body of a 401, and passes every other answer on.
type explainedRefusal struct {
	http.ResponseWriter
	cause    string
	replaced bool
}

func (w *explainedRefusal) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *explainedRefusal) WriteHeader(code int) {
	if code != http.StatusUnauthorized {
		w.ResponseWriter.WriteHeader(code)
		return
	}
	w.replaced = true
	// kubectl ignores the body of a refused discovery request, but prints warnings.
	if warning, err := utilnet.NewWarningHeader(miscellaneousWarning, "", w.cause); err == nil {
		w.Header().Add("Warning", warning)
	}
	w.Header().Set("Content-Type", runtime.ContentTypeJSON)
	w.ResponseWriter.WriteHeader(code)
	status := apierrors.NewUnauthorized("Unauthorized: " + w.cause).Status()
	status.APIVersion, status.Kind = "v1", "Status"
	_ = json.NewEncoder(w.ResponseWriter).Encode(status) // The client may have gone.
}

func (w *explainedRefusal) Write(body []byte) (int, error) {
	if w.replaced {
		return len(body), nil
	}
	return w.ResponseWriter.Write(body)
}
