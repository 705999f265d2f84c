package integration

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
)

func TestASlowDeleteKeepsShowingItsLastError(t *testing.T) {
	t.Parallel()
	s := shared.newNamespace(t)
	s.addBinding("web")
	eventually(t, s.bindingIs("web", "Programmed", "True/Programmed"))
	var attempts atomic.Int32
	shared.cloud.inject(s.key("web"), fault{do: func(ctx context.Context, _ string) error {
		attempts.Add(1)
		<-ctx.Done()
		return errors.New("still attached")
	}})
	s.deleteBinding("web")
	failed := s.bindingIs("web", "Programmed", "False/ProviderError", "still attached")
	eventually(t, failed)
	next := attempts.Load() + 2
	eventually(t, func() error {
		must(t, failed())
		if attempts.Load() < next {
			return errors.New("no further attempt has run its course")
		}
		return nil
	})
	shared.cloud.inject(s.key("web"), fault{})
	eventually(t, s.bindingGone("web"))
}
