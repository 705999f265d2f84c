package dns

import (
	"context"
	"sync"
	"time"

	"github.com/miekg/dns"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// probePeriod is how often the server is tried after a call has failed.
const probePeriod = time.Second

// Watch reports the balancers whose calls failed during an outage, as soon as the server answers again or
// the key has been put right. Otherwise their records would stay stale for a backoff of up to five minutes.
func (p *Provider) Watch(ctx context.Context, changed func(provider.Ref)) {
	waiting, wasDown := sets.New[provider.Ref](), false
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		if waiting.Insert(p.failed.take()...); len(waiting) == 0 {
			return
		}
		if !p.serverAnswers(ctx) {
			wasDown = true
			return
		}
		// A call that failed while the server was up, as by a conflict, is left to its backoff.
		if wasDown {
			for ref := range waiting {
				changed(ref)
			}
		}
		clear(waiting)
		wasDown = false
	}, probePeriod)
}

func (p *Provider) serverAnswers(ctx context.Context) bool {
	c, err := p.connect(ctx)
	if err != nil {
		return false
	}
	defer c.Close()
	_, err = c.lookup(ctx, p.zone, dns.TypeSOA)
	return err == nil
}

// failedCalls has the balancers for which a call has failed since Watch last looked.
type failedCalls struct {
	mu   sync.Mutex
	refs sets.Set[provider.Ref]
}

func (f *failedCalls) add(ref provider.Ref) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.refs == nil {
		f.refs = sets.New[provider.Ref]()
	}
	f.refs.Insert(ref)
}

func (f *failedCalls) take() []provider.Ref {
	f.mu.Lock()
	defer f.mu.Unlock()
	defer clear(f.refs)
	return f.refs.UnsortedList()
}
