package server

import (
	"context"
	"crypto/tls"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sync/errgroup"
	"k8s.io/component-base/metrics"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding"
	"github.com/peer-apiserver/peer-apiserver/internal/controller/liveness"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/fencing"
	"github.com/peer-apiserver/peer-apiserver/internal/server/election"
)

// leader runs the control loops whenever this replica is elected.
type leader struct {
	*Server
	leading         *metrics.Gauge
	livenessMetrics *liveness.Metrics
	bindingMetrics  *binding.Metrics
	// probeCertificate is nil unless the flags give one.
	probeCertificate func() *tls.Certificate
}

func (s *Server) addControlLoops(ctx context.Context) error {
	l := &leader{
		Server:          s,
		leading:         newLeaderGauge(),
		livenessMetrics: liveness.NewMetrics(registerMetrics),
		bindingMetrics:  binding.NewMetrics(registerMetrics, slices.Collect(maps.Keys(s.providers.ByName))),
	}
	if s.options.ProbeCertFile != "" {
		var err error
		if l.probeCertificate, err = pki.FollowKeyPair(s.options.ProbeCertFile, s.options.ProbeKeyFile); err != nil {
			return fmt.Errorf("--probe-client-cert-file and --probe-client-key-file: %w", err)
		}
	}
	elector := &election.Elector{
		Client: s.store.control, Prefix: s.store.key("election"), Rank: len(s.resources),
		Lead: l.lead, Succeeded: s.stopEmbeddedBalancers,
	}
	if s.store.embedded != nil {
		if err := elector.Reset(ctx); err != nil {
			return err
		}
	}
	s.tasks = append(s.tasks, func(ctx context.Context) {
		// A replica that cannot serve must not keep the lead from one that can.
		if s.WaitReady(ctx) == nil {
			elector.Run(ctx)
		}
	})
	return nil
}

// lead makes every loop and cache anew, so that nothing is left of an earlier term.
func (l *leader) lead(ctx context.Context, term *election.Term) error {
	l.leading.Set(1)
	defer l.leading.Set(0)
	defer l.livenessMetrics.Reset()
	defer l.bindingMetrics.Reset()

	ctx, cancel := context.WithCancel(fencing.WithTerm(ctx, term.Number))
	defer cancel()
	running, ctx := errgroup.WithContext(ctx)
	loops := &loops{leader: l, term: term}
	if err := loops.build(ctx); err != nil {
		// Each still runs, to no effect, since that is what stops its queues.
		cancel()
		running.Go(func() error { return err })
	}
	loops.start(ctx, running)
	return running.Wait()
}
