package joining

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-base/metrics"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/join"
)

const resultGranted = "Granted"

var (
	joins = metrics.NewCounterVec(&metrics.CounterOpts{
		Name:           "peer_apiserver_joins_total",
		Help:           "Requests to join, by result: Granted, or the reason of the refusal.",
		StabilityLevel: metrics.ALPHA,
	}, []string{"result"})
	renewals = metrics.NewCounterVec(&metrics.CounterOpts{
		Name:           "peer_apiserver_certificate_renewals_total",
		Help:           "Requests of joined machines for a new certificate, by result: Granted, or the reason of the refusal.",
		StabilityLevel: metrics.ALPHA,
	}, []string{"result"})
)

var (
	errUnknownToken = refuse(join.ReasonUnknownToken,
		"the server does not know this token: its invitation was deleted, or its secret is wrong; make a new one with: kubectl peering invite")
	errBusy = apierrors.NewTooManyRequests("too many requests to join or renew; try again", 1)
)

// refuse returns a refusal that no retry can cure.
func refuse(reason metav1.StatusReason, format string, args ...any) error {
	return &apierrors.StatusError{ErrStatus: metav1.Status{
		Status: metav1.StatusFailure, Code: http.StatusForbidden, Reason: reason, Message: fmt.Sprintf(format, args...),
	}}
}

// report counts and logs a call that failed, and returns what to tell the caller.
func (s *service) report(ctx context.Context, c *call, results *metrics.CounterVec, err error) metav1.Status {
	var refusal *apierrors.StatusError
	if errors.As(err, &storageError{}) || !errors.As(err, &refusal) {
		// The cause may name etcd's addresses, so it goes only to the log.
		refusal = apierrors.NewServiceUnavailable("the server cannot answer now, and its log says why; try again")
	}
	status := refusal.Status()
	results.WithLabelValues(string(status.Reason)).Inc()
	if s.refusalLog.Allow() {
		klog.FromContext(ctx).Info("Refused a machine", "path", c.URL.Path, "from", c.RemoteAddr, "machine", c.machine, "reason", status.Reason, "detail", err.Error())
	}
	return status
}

func writeStatus(w http.ResponseWriter, status metav1.Status) {
	status.APIVersion, status.Kind = "v1", "Status"
	if status.Code == http.StatusTooManyRequests || status.Code == http.StatusServiceUnavailable {
		w.Header().Set("Retry-After", "1")
	}
	w.WriteHeader(int(status.Code))
	_ = json.NewEncoder(w).Encode(status) // The client may have gone.
}
