package streams

import (
	"context"
	"crypto/tls"
	"errors"
	"net/http"
	"net/url"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizer"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

// A stream's caller is checked again after between one and one and a half of this.
const reauthorizePeriod = 20 * time.Second

// caller is what is kept of the request that opened a stream.
type caller struct {
	tls           *tls.ConnectionState
	authorization string
	remoteAddress string
	attributes    authorizer.Attributes
}

// keepAuthorized ends the stream once a heartbeat from its caller would be refused.
func (s *stream) keepAuthorized() (stop func()) {
	timer := time.AfterFunc(wait.Jitter(reauthorizePeriod, 0.5), s.reauthorize)
	s.nextAuthorization.Store(timer)
	return func() { timer.Stop() }
}

func (s *stream) reauthorize() {
	if s.closed.Load() {
		return
	}
	ctx, cancel := context.WithTimeout(s.hub.ctx, storageTimeout)
	defer cancel()
	if err := s.hub.authorize(ctx, s.caller); err == nil {
		s.nextAuthorization.Load().Reset(wait.Jitter(reauthorizePeriod, 0.5))
	} else if s.hub.ctx.Err() == nil { // A shutdown fails the check, and closes the stream itself.
		s.fail(err)
	}
}

// revoke ends the stream of a revoked certificate, and stops its timer, which would otherwise keep
// the peer alive for up to a lease duration. The stream may have closed long ago.
func (s *stream) revoke(cause error) {
	s.fail(apierrors.NewUnauthorized("Unauthorized: " + cause.Error()))
	// fail has waited for any heartbeat in progress, so nothing starts the timer again.
	s.timer.stop()
}

func (h *Hub) authorize(ctx context.Context, c *caller) error {
	req := (&http.Request{Method: http.MethodGet, URL: &url.URL{}, Header: http.Header{}, TLS: c.tls, RemoteAddr: c.remoteAddress}).WithContext(ctx)
	if c.authorization != "" {
		req.Header.Set("Authorization", c.authorization)
	}
	response, ok, err := h.Authenticator.AuthenticateRequest(req)
	if err != nil || !ok || response.User.GetName() != c.attributes.GetUser().GetName() {
		return apierrors.NewUnauthorized("the credential that opened this stream is no longer accepted")
	}
	if decision, _, err := h.Authorizer.Authorize(ctx, asUser{c.attributes, response.User}); decision != authorizer.DecisionAllow {
		return apierrors.NewForbidden(peering.Resource("peerendpoints"), c.attributes.GetName(),
			errors.Join(errors.New("the user that opened this stream may no longer create peerendpoints/lease"), err))
	}
	return nil
}

// asUser has the caller as they are now, since a token's groups can change.
type asUser struct {
	authorizer.Attributes
	user user.Info
}

func (a asUser) GetUser() user.Info { return a.user }
