package balancer

import (
	"context"
	"crypto/rand"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	// pollHold is how long a poll waits for a change. The protocol allows 30 seconds.
	pollHold = 20 * time.Second
	// keptChanges is how many changes a caller may miss, and still be told only of those.
	keptChanges = 4096
)

// changeLog lists the balancers whose verdicts have changed, for callers that follow it with a
// cursor. It keeps nothing for a caller, so any number of them may poll, and may vanish.
type changeLog struct {
	// cursorPrefix is random, so that a cursor from before a restart is not taken for a position in this log.
	cursorPrefix string

	mu sync.Mutex
	// ids has the latest changes, oldest first, and dropped counts those before them.
	ids     []string
	dropped int
	// grown is closed and replaced at each change.
	grown chan struct{}
}

func newChangeLog() *changeLog {
	return &changeLog{cursorPrefix: rand.Text() + "-", grown: make(chan struct{})}
}

func (l *changeLog) add(ref provider.Ref) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.ids) == 2*keptChanges {
		l.ids = slices.Delete(l.ids, 0, keptChanges)
		l.dropped += keptChanges
	}
	l.ids = append(l.ids, ref.ID)
	close(l.grown)
	l.grown = make(chan struct{})
}

// poll answers once there is a change after the cursor, or with none after pollHold.
func (l *changeLog) poll(ctx context.Context, request protocol.Changes) (protocol.ChangesReply, error) {
	reply, grown := l.since(request.Cursor)
	if reply.Cursor == request.Cursor {
		select {
		case <-grown:
			reply, _ = l.since(request.Cursor)
		case <-time.After(pollHold):
		case <-ctx.Done():
		}
	}
	return reply, nil
}

// since returns the changes after a cursor, and a channel that is closed at the next one.
func (l *changeLog) since(cursor string) (protocol.ChangesReply, <-chan struct{}) {
	l.mu.Lock()
	defer l.mu.Unlock()
	end := l.dropped + len(l.ids)
	reply := protocol.ChangesReply{Cursor: l.cursorPrefix + strconv.Itoa(end)}
	number, ours := strings.CutPrefix(cursor, l.cursorPrefix)
	if position, err := strconv.Atoi(number); !ours || err != nil || position < l.dropped || position > end {
		reply.All = true
	} else {
		reply.IDs = slices.Compact(slices.Sorted(slices.Values(l.ids[position-l.dropped:])))
	}
	return reply, l.grown
}
