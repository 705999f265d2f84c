//go:build e2e && benchmark

package benchmark_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const (
	clients = 32
	warmUp  = time.Second
	window  = 3 * time.Second
)

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }

// ownConnection returns a configuration whose clients speak protobuf over a
// connection that no other shares, with no rate limit.
func ownConnection(config *rest.Config) *rest.Config {
	config = rest.CopyConfig(config)
	config.ContentType = runtime.ContentTypeProtobuf
	config.QPS = -1
	config.Dial = new(net.Dialer).DialContext
	return config
}

func kubeClient(config *rest.Config) kubernetes.Interface {
	return kubernetes.NewForConfigOrDie(ownConnection(config))
}

func peeringClient(config *rest.Config) clientset.Interface {
	return clientset.NewForConfigOrDie(ownConnection(config))
}

// forEach does n jobs, as many at a time as there are clients.
func forEach(t *testing.T, n int, job func(i int) error) {
	t.Helper()
	var next atomic.Int64
	errs := make([]error, clients)
	var group sync.WaitGroup
	for worker := range errs {
		group.Go(func() {
			for i := int(next.Add(1)) - 1; i < n && errs[worker] == nil; i = int(next.Add(1)) - 1 {
				errs[worker] = job(i)
			}
		})
	}
	group.Wait()
	framework.Must(t, errors.Join(errs...))
}

// programs are the processes that take part in a workload, by name.
type programs map[string]*framework.Process

// rate has each worker repeat its operation, and records their combined rate after a warm-up. Under
// NAME/PROGRAM it records each program's CPU time per operation in microseconds, which shows the bottleneck.
func (f figures) rate(t *testing.T, name string, workers []func() error, involved programs) {
	t.Helper()
	framework.Must(t, f.tryRate(t, name, workers, involved))
}

// tryRate is rate, but records nothing and returns an error if an operation fails.
func (f figures) tryRate(t *testing.T, name string, workers []func() error, involved programs) error {
	t.Helper()
	spent := func() map[string]time.Duration {
		all := map[string]time.Duration{"load-generator": ownCPUTime(t)}
		for program, process := range involved {
			all[program] = process.CPUTime(t)
		}
		return all
	}
	var done atomic.Int64
	from := time.Now().Add(warmUp)
	until := from.Add(window)
	errs := make([]error, len(workers))
	var group sync.WaitGroup
	for i, operation := range workers {
		group.Go(func() {
			for now := time.Now(); errs[i] == nil && now.Before(until); {
				errs[i] = operation()
				if now = time.Now(); now.After(from) && now.Before(until) {
					done.Add(1)
				}
			}
		})
	}
	time.Sleep(time.Until(from))
	before := spent()
	group.Wait()
	if err := cmp.Or(errs...); err != nil {
		return err
	}
	f[name] = float64(done.Load()) / window.Seconds()
	for program, after := range spent() {
		f[name+"/"+program] = float64((after - before[program]).Microseconds()) / float64(done.Load())
	}
	return nil
}

// processes are the programs whose CPU time counts towards a workload. The load generator is not among them.
type processes []*framework.Process

// cpu returns the user and system time used so far.
func (all processes) cpu(t *testing.T) (total time.Duration) {
	t.Helper()
	for _, p := range all {
		total += p.CPUTime(t)
	}
	return total
}

// ownCPUTime returns the CPU time of the test process, which is the load generator.
func ownCPUTime(t *testing.T) time.Duration {
	t.Helper()
	var used syscall.Rusage
	framework.Must(t, syscall.Getrusage(syscall.RUSAGE_SELF, &used))
	return time.Duration(used.Utime.Nano() + used.Stime.Nano())
}

// awaitIdle returns once the processes have used under a tenth of a core for 1.5 s, which is longer than
// either side defers any work.
func (all processes) awaitIdle(t *testing.T) {
	t.Helper()
	const step, steps = 250 * time.Millisecond, 6
	var used []time.Duration
	for deadline := time.Now().Add(5 * time.Minute); time.Now().Before(deadline); time.Sleep(step) {
		used = append(used, all.cpu(t))
		if last := len(used) - 1; last >= steps && used[last]-used[last-steps] < step*steps/10 {
			return
		}
	}
	t.Fatal("the processes never went idle")
}

// profile starts a CPU profile of an API server, and saves it in the -profiles directory. Call wait before
// starting the next one.
func profile(t *testing.T, server *rest.Config, name string, seconds int) (wait func()) {
	var group sync.WaitGroup
	if *profiles != "" && server != nil {
		group.Go(func() { saveProfile(t, server, name+".prof", "profile?seconds="+strconv.Itoa(seconds)) })
	}
	return group.Wait
}

func saveProfile(t *testing.T, server *rest.Config, file, path string) {
	ctx, cancel := context.WithTimeout(t.Context(), framework.Timeout)
	defer cancel()
	data, err := kubeClient(server).Discovery().RESTClient().Get().RequestURI("/debug/pprof/" + path).DoRaw(ctx)
	if err := errors.Join(err, os.WriteFile(filepath.Join(*profiles, file), data, 0o644)); err != nil {
		// An overloaded server may not answer, and that must not lose the figures.
		fmt.Printf("Could not save %s: %v\n", file, err)
	}
}
