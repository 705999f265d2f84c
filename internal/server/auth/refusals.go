package auth

import (
	"crypto/tls"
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

// ExplainRefusals adds the reason to a 401 if the client's certificate has expired, is not valid
// yet or was revoked. k8s.io/apiserver says only "Unauthorized". It refuses nothing
// itself: the client may have a token too, and refusals must be audited.
func (c *Certificates) ExplainRefusals(chain http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if req.TLS != nil && len(req.TLS.PeerCertificates) > 0 {
			w = responsewriter.WrapForHTTP1Or2(&explainedRefusal{ResponseWriter: w, certificates: c, connection: req.TLS})
		}
		chain.ServeHTTP(w, req)
	})
}

// problem says what is wrong with a connection's certificate, if its holder may be told.
func (c *Certificates) problem(connection *tls.ConnectionState) error {
	if id, _ := c.identify(connection); id != nil {
		return c.revocations.Refuses(id.holder)
	}
	return pki.CheckDates(connection.PeerCertificates[0], time.Now())
}

// explainedRefusal replaces the body of a 401 that it can explain, and passes every other answer on.
type explainedRefusal struct {
	http.ResponseWriter
	certificates *Certificates
	connection   *tls.ConnectionState
	replaced     bool
}

func (w *explainedRefusal) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *explainedRefusal) WriteHeader(code int) {
	var cause error
	if code == http.StatusUnauthorized {
		cause = w.certificates.problem(w.connection)
	}
	if cause == nil {
		w.ResponseWriter.WriteHeader(code)
		return
	}
	w.replaced = true
	// kubectl ignores the body of a refused discovery request, but prints warnings.
	if warning, err := utilnet.NewWarningHeader(miscellaneousWarning, "", cause.Error()); err == nil {
		w.Header().Add("Warning", warning)
	}
	w.Header().Set("Content-Type", runtime.ContentTypeJSON)
	w.ResponseWriter.WriteHeader(code)
	status := apierrors.NewUnauthorized("Unauthorized: " + cause.Error()).Status()
	status.APIVersion, status.Kind = "v1", "Status"
	_ = json.NewEncoder(w.ResponseWriter).Encode(status) // The client may have gone.
}

func (w *explainedRefusal) Write(body []byte) (int, error) {
	if w.replaced {
		return len(body), nil
	}
	return w.ResponseWriter.Write(body)
}
