package streams

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizer"
)

func TestACallerIsCheckedAsWhoTheyAreNow(t *testing.T) {
	opener := &user.DefaultInfo{Name: "ann", Groups: []string{"agents"}}
	for name, test := range map[string]struct {
		now  user.Info
		want metav1.StatusReason
	}{
		"nothing has changed":  {now: opener},
		"the token is revoked": {want: metav1.StatusReasonUnauthorized},
		"it is another user's": {now: &user.DefaultInfo{Name: "bob", Groups: opener.Groups}, want: metav1.StatusReasonUnauthorized},
		"the group is left":    {now: &user.DefaultInfo{Name: "ann"}, want: metav1.StatusReasonForbidden},
	} {
		hub := &Hub{Config: Config{
			Authenticator: authenticator.RequestFunc(func(*http.Request) (*authenticator.Response, bool, error) {
				return &authenticator.Response{User: test.now}, test.now != nil, nil
			}),
			Authorizer: authorizer.AuthorizerFunc(func(_ context.Context, a authorizer.Attributes) (authorizer.Decision, string, error) {
				if slices.Contains(a.GetUser().GetGroups(), "agents") {
					return authorizer.DecisionAllow, "", nil
				}
				return authorizer.DecisionNoOpinion, "", errors.New("no rule allows it")
			}),
		}}
		err := hub.authorize(t.Context(), &caller{attributes: authorizer.AttributesRecord{User: opener}})
		if apierrors.ReasonForError(err) != test.want || (err == nil) != (test.want == "") {
			t.Errorf("%s: got %v, want the reason %q", name, err, test.want)
		}
	}
}
