package balancer

import (
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func TestAPollIsHeldUntilAVerdictChanges(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log := newChangeLog()
		var cursor string
		poll := func(want string) {
			t.Helper()
			started := time.Now()
			reply, err := log.poll(t.Context(), protocol.Changes{Cursor: cursor})
			must(t, err)
			if got := fmt.Sprint(reply.All, reply.IDs, time.Since(started)); got != want {
				t.Errorf("got %s, want %s", got, want)
			}
			cursor = reply.Cursor
		}
		poll("true [] 0s")
		poll("false [] 20s")
		time.AfterFunc(time.Second, func() { log.add(provider.Ref{ID: "a"}) })
		poll("false [a] 1s")

		// These happen between two polls.
		for _, id := range []string{"c", "b", "c"} {
			log.add(provider.Ref{ID: id})
		}
		beforeLostReply := cursor
		poll("false [b c] 0s")
		cursor = beforeLostReply
		poll("false [b c] 0s")

		// After a restart, the log grows past the old cursor's position.
		log = newChangeLog()
		for range 5 {
			log.add(provider.Ref{ID: "a"})
		}
		poll("true [] 0s")
	})
}

func TestNoChangeIsMissedHoweverOldTheCursor(t *testing.T) {
	log := newChangeLog()
	const total = 3*keptChanges + 7
	var cursors []string
	for i := range total {
		reply, _ := log.since("")
		cursors = append(cursors, reply.Cursor)
		log.add(provider.Ref{ID: fmt.Sprint(i)})
	}
	for _, missed := range []int{1, keptChanges, keptChanges + 7, keptChanges + 8, total} {
		reply, _ := log.since(cursors[total-missed])
		exact := len(reply.IDs) == missed && slices.Contains(reply.IDs, fmt.Sprint(total-missed))
		if reply.All == exact || reply.All && missed <= keptChanges {
			t.Errorf("after %d missed changes: all is %v, with %d IDs", missed, reply.All, len(reply.IDs))
		}
	}
	if len(log.ids) > 2*keptChanges {
		t.Errorf("it keeps %d changes", len(log.ids))
	}
}

func FuzzCursor(f *testing.F) {
	for _, position := range []string{"", "0", "1", "2", "-1", "+1", "99999999999999999999"} {
		f.Add(position)
	}
	log := newChangeLog()
	log.add(provider.Ref{ID: "a"})
	f.Fuzz(func(t *testing.T, position string) {
		if reply, _ := log.since(position); !reply.All {
			t.Errorf("a foreign cursor gave %+v", reply)
		}
		if reply, _ := log.since(log.cursorPrefix + position); reply.Cursor != log.cursorPrefix+"1" || reply.All && reply.IDs != nil {
			t.Errorf("got %+v", reply)
		}
	})
}
