package streams

import (
	"context"
	"errors"
	"testing"
)

func TestARequestIsServedOnlyByALaterConfirmationThatSucceeds(t *testing.T) {
	began, results := make(chan struct{}), make(chan error)
	c := newConfirmer(func(context.Context) error {
		began <- struct{}{}
		return <-results
	}, func() int { return 1 })
	go c.run(t.Context())
	wantWaiting := func(request <-chan struct{}, why string) {
		t.Helper()
		select {
		case <-request:
			t.Fatal(why)
		default:
		}
	}

	early := c.request()
	<-began
	late, alsoLate := c.request(), c.request()
	results <- errors.New("etcd is down")
	<-began
	wantWaiting(early, "a failed confirmation served a request")
	results <- nil
	<-early
	<-began
	wantWaiting(late, "a confirmation that had already begun served a request")
	results <- nil
	<-late
	<-alsoLate
}
