// Package fencing carries the leader's term to the providers, in the context of each call.
package fencing

import "context"

type termKey struct{}

// WithTerm marks calls as made by the leader of the given term. A later leader
// always has a higher term, so a provider can refuse a deposed leader's calls.
func WithTerm(ctx context.Context, term int64) context.Context {
	return context.WithValue(ctx, termKey{}, term)
}

// TermFrom returns the caller's term, or 0 if it has none.
func TermFrom(ctx context.Context) int64 {
	term, _ := ctx.Value(termKey{}).(int64)
	return term
}
