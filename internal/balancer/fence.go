package balancer

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
)

// sequenceMemory is how long an idle balancer's last stamp is kept: far longer than a call can be in flight.
const sequenceMemory = time.Hour

// fence lets one change through at a time for each balancer, and refuses those of
// a deposed leader and those that a later one has overtaken.
type fence struct {
	file  string
	files *statefile.Tracker

	mu   sync.Mutex
	term int64
	// gates needs no saving, since no call in flight survives a restart.
	gates    map[string]*gate
	prunedAt time.Time
}

// gate orders the changes to one balancer.
type gate struct {
	// turn is a mutex whose wait can be cancelled: it is full while a change runs.
	turn   chan struct{}
	last   protocol.Stamp
	usedAt time.Time
}

// openFence starts from the term in a file. With a damaged one, it follows the first leader to call.
func openFence(ctx context.Context, file string, files *statefile.Tracker) (*fence, error) {
	f := &fence{file: file, files: files, gates: map[string]*gate{}}
	var term int64
	content, err := os.ReadFile(file)
	if err == nil {
		term, err = strconv.ParseInt(strings.TrimSpace(string(bytes.TrimPrefix(content, []byte("\ufeff")))), 10, 64)
	}
	if err == nil {
		f.term = term
	} else if err := files.SetAsideIfDamaged(ctx, file, err); err != nil {
		return nil, fmt.Errorf("read the last leader's term: %w", err)
	}
	return f, nil
}

// observe refuses a term that is over, and remembers a new one.
func (f *fence) observe(ctx context.Context, term int64) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if term < f.term {
		return &protocol.Error{Code: protocol.CodeStale, Message: fmt.Sprintf("the caller's term %d is over: this host follows the leader of term %d", term, f.term)}
	}
	if term > f.term {
		f.term = term
		klog.FromContext(ctx).Info("Following a new leader", "term", term)
		f.files.Write(ctx, f.file, fmt.Appendln(nil, term))
	}
	return nil
}

// forgetTerm makes the fence follow the next leader to call, whatever its term.
func (f *fence) forgetTerm(ctx context.Context) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.term = 0
	f.files.Write(ctx, f.file, fmt.Appendln(nil, f.term))
}

// pass runs a change to a balancer, unless it is stale.
func (f *fence) pass(ctx context.Context, id string, stamp protocol.Stamp, change func() error) error {
	g := f.gate(id, time.Now())
	select {
	case g.turn <- struct{}{}:
		defer func() { <-g.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	// Check the term after the wait, since a new leader may have called meanwhile.
	if err := f.observe(ctx, stamp.Term); err != nil {
		return err
	}
	if stamp.Term == g.last.Term && stamp.Sequence < g.last.Sequence {
		return &protocol.Error{Code: protocol.CodeStale, Message: fmt.Sprintf("call %d was overtaken by call %d", stamp.Sequence, g.last.Sequence)}
	}
	g.last = stamp
	return change()
}

func (f *fence) gate(id string, now time.Time) *gate {
	f.mu.Lock()
	defer f.mu.Unlock()
	if now.Sub(f.prunedAt) > sequenceMemory {
		f.prunedAt = now
		maps.DeleteFunc(f.gates, func(_ string, g *gate) bool { return now.Sub(g.usedAt) > sequenceMemory && len(g.turn) == 0 })
	}
	if f.gates[id] == nil {
		f.gates[id] = &gate{turn: make(chan struct{}, 1)}
	}
	f.gates[id].usedAt = now
	return f.gates[id]
}
