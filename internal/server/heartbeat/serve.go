package heartbeat

import (
	"net/http"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/audit"
	"k8s.io/apiserver/pkg/endpoints/handlers/negotiation"
	"k8s.io/apiserver/pkg/endpoints/handlers/responsewriters"
	"k8s.io/apiserver/pkg/endpoints/metrics"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/registry/rest"

	"github.com/peer-apiserver/peer-apiserver/internal/server/scheme"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// plainHeartbeat decodes a well-formed heartbeat with no request options, or returns nil.
// k8s.io/apiserver's create handler serves all others, so errors read as for any resource.
func plainHeartbeat(req *http.Request, info *request.RequestInfo, body []byte) *peering.PeerLease {
	query := req.URL.Query()
	query.Del("timeout")
	if len(query) > 0 || info.APIGroup != v1alpha1.GroupName || info.APIVersion != v1alpha1.SchemeGroupVersion.Version ||
		info.Namespace == "" || len(info.Parts) != 3 ||
		strings.Contains(req.Header.Get("Accept"), "as=") {
		return nil
	}
	if _, _, err := negotiation.NegotiateOutputMediaType(req, scheme.Codecs, negotiation.DefaultEndpointRestrictions); err != nil {
		return nil
	}
	input, err := negotiation.NegotiateInputSerializer(req, false, scheme.Codecs)
	if err != nil {
		return nil
	}
	want := v1alpha1.SchemeGroupVersion.WithKind("PeerLease")
	lease := &peering.PeerLease{}
	_, kind, err := scheme.Codecs.DecoderToVersion(input.StrictSerializer, peering.SchemeGroupVersion).Decode(body, &want, lease)
	if err != nil || *kind != want || lease.Namespace != "" && lease.Namespace != info.Namespace || len(lease.OwnerReferences) > 0 {
		return nil
	}
	return lease
}

// serveFrom replaces k8s.io/apiserver's create handler, most of whose work would be to
// track managed fields of an object that is never stored. It runs no admission, which
// heartbeats are exempt from.
func serveFrom(leases rest.NamedCreater) serveFunc {
	return func(w http.ResponseWriter, req *http.Request, info *request.RequestInfo, body []byte) bool {
		lease := plainHeartbeat(req, info, body)
		if lease == nil {
			return false
		}
		version := v1alpha1.SchemeGroupVersion
		ctx := request.WithNamespace(req.Context(), info.Namespace)
		audit.LogRequestObject(ctx, lease, version, version.WithResource(info.Resource), info.Subresource, scheme.Codecs)

		code := http.StatusCreated
		if answer, err := leases.Create(ctx, info.Name, lease, nil, &metav1.CreateOptions{}); err != nil {
			if ctx.Err() != nil {
				err = apierrors.NewTimeoutError("the heartbeat did not complete: "+ctx.Err().Error(), 0)
			}
			code = scheme.WriteError(w, req, err)
		} else {
			responsewriters.WriteObjectNegotiated(scheme.Codecs, negotiation.DefaultEndpointRestrictions, version, w, req, code, answer, false)
		}
		received, _ := request.ReceivedTimestampFrom(ctx)
		metrics.MonitorRequest(req, http.MethodPost, version.Group, version.Version, info.Resource, info.Subresource,
			metrics.CleanScope(info), metrics.APIServerComponent, false, "", code, 0, time.Since(received))
		return true
	}
}
