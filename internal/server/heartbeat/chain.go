// Package heartbeat is the server's fast path for heartbeats (POST peerendpoints/NAME/lease),
// and decides what happens to them under overload. pkg/heartbeat is the client side.
//
// A heartbeat passes withWorkers, shortChain, withLimits and serveFrom, in that order.
package heartbeat

import (
	"net/http"
	"strings"

	apifilters "k8s.io/apiserver/pkg/endpoints/filters"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/registry/rest"
	genericapiserver "k8s.io/apiserver/pkg/server"
	serverfilters "k8s.io/apiserver/pkg/server/filters"

	"github.com/peer-apiserver/peer-apiserver/internal/server/streams"
)

// BuildHandlerChain puts k8s.io/apiserver's filters before api. Heartbeats take a shorter
// chain to leases, which is the storage of peerendpoints/lease, and so do the requests for lease streams,
// which api must serve. They take the full one if they
// need a filter that only it has: tracing, impersonation or --shutdown-send-retry-after.
//
// It also marks heartbeats as long-running in config. See withLimits for why.
func BuildHandlerChain(api http.Handler, config *genericapiserver.Config, leases rest.NamedCreater, tracing bool) http.Handler {
	otherLongRunning := config.LongRunningFunc
	config.LongRunningFunc = func(req *http.Request, info *request.RequestInfo) bool {
		return isHeartbeat(info) || otherLongRunning(req, info)
	}
	api = withLimits(api, serveFrom(leases))
	full := genericapiserver.DefaultBuildHandlerChain(api, config)
	heartbeats := full
	if !tracing && !config.ShutdownSendRetryAfter {
		heartbeats = shortChain(api, config)
	}
	heartbeats = withWorkers(heartbeats)
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if (req.Method == http.MethodPost || req.Header.Get("Upgrade") != "") && !impersonates(req) {
			if info, err := config.RequestInfoResolver.NewRequestInfo(req); err == nil && (isHeartbeat(info) || streams.IsStream(info)) {
				heartbeats.ServeHTTP(w, req.WithContext(request.WithRequestInfo(req.Context(), info)))
				return
			}
		}
		full.ServeHTTP(w, req)
	})
}

// shortChain lists the filters from the inside out, in the order of DefaultBuildHandlerChain.
// It leaves out the latency tracking of each filter, and the filters that skip long-running requests.
func shortChain(handler http.Handler, c *genericapiserver.Config) http.Handler {
	handler = apifilters.WithAuthorization(handler, c.Authorization.Authorizer, c.Serializer)
	handler = apifilters.WithAudit(handler, c.AuditBackend, c.AuditPolicyRuleEvaluator, c.LongRunningFunc)
	unauthorized := apifilters.WithFailedAuthenticationAudit(apifilters.Unauthorized(c.Serializer), c.AuditBackend, c.AuditPolicyRuleEvaluator)
	handler = apifilters.WithAuthentication(handler, c.Authentication.Authenticator, unauthorized, c.Authentication.APIAudiences, c.Authentication.RequestHeaderConfig)
	handler = serverfilters.WithCORS(handler, c.CorsAllowedOriginList, nil, nil, nil, "true")
	handler = apifilters.WithWarningRecorder(handler)
	if !c.SecureServing.DisableHTTP2 && c.GoawayChance > 0 {
		handler = serverfilters.WithProbabilisticGoaway(handler, c.GoawayChance)
	}
	handler = apifilters.WithCacheControl(handler)
	handler = serverfilters.WithHSTS(handler, c.HSTSDirectives)
	handler = serverfilters.WithHTTPLogging(handler)
	handler = apifilters.WithRequestReceivedTimestamp(handler)
	handler = serverfilters.WithPanicRecovery(handler, c.RequestInfoResolver)
	return apifilters.WithAuditInit(handler)
}

func impersonates(req *http.Request) bool {
	for name := range req.Header {
		if strings.HasPrefix(name, "Impersonate-") {
			return true
		}
	}
	return false
}
