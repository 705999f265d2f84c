package auth

import (
	"context"

	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/endpoints/request"
)

// AsServer returns a context for which IsServer is true, for code that calls the storage with no request.
func AsServer(ctx context.Context) context.Context {
	return request.WithUser(ctx, &serverUser{user.DefaultInfo{Name: user.APIServerUser}})
}
