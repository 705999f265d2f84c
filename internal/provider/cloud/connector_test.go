package cloud

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	cloudprovider "k8s.io/cloud-provider"
	fakecloud "k8s.io/cloud-provider/fake"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
	"github.com/peer-apiserver/peer-apiserver/test/recordingcloud"
)

func TestABadCloudFailsAtStart(t *testing.T) {
	bare := register(func(io.Reader) (cloudprovider.Interface, error) {
		return &fakecloud.Cloud{DisableLoadBalancers: true}, nil
	})
	for want, config := range map[string]Config{
		"does not support load balancers": {Name: bare},
		"no such cloud provider":          {Name: "nimbus"},
		"cloud.name: Required":            {},
		"no such file":                    {Name: recordingcloud.Name, ConfigFile: filepath.Join(t.TempDir(), "absent")},
		"cloud.concurrency":               {Name: recordingcloud.Name, Concurrency: -1},
		"cloud.callsPerSecond":            {Name: recordingcloud.Name, CallsPerSecond: -1},
		"without callsPerSecond":          {Name: recordingcloud.Name, Burst: 2},
	} {
		if _, err := New(config, Cluster{}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: got %v, want %q", config, err, want)
		}
	}
}

func TestACloudThatCannotStartFailsCallsUntilItsConfigFileIsFixed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, Config{})
		file := filepath.Join(t.TempDir(), "cloud.conf")
		write := func(text string) {
			if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
				t.Fatal(err)
			}
		}
		name := register(func(config io.Reader) (cloudprovider.Interface, error) {
			if text, _ := io.ReadAll(config); string(text) != "good" {
				panic("bad region")
			}
			return f.cloud.Provider(), nil
		})
		write("bad")
		var err error
		if f.provider, err = New(Config{Name: name, ConfigFile: file}, Cluster{}); err != nil {
			t.Fatal(err)
		}
		defer func() { _ = f.provider.Close() }()
		// Long enough for the retries to have reached their slowest pace.
		time.Sleep(time.Hour)
		if _, err := f.provider.Ensure(t.Context(), f.request); err == nil || !strings.Contains(err.Error(), "bad region") {
			t.Errorf("got %v, want the cloud's complaint", err)
		}
		write("\ufeffgood")
		time.Sleep(2 * time.Minute)
		f.ensure()
	})
}

func TestCallsKeepWithinTheLimits(t *testing.T) {
	for name, test := range map[string]struct {
		config   Config
		inFlight int32
		took     time.Duration
	}{
		"defaults":    {Config{}, 32, 2 * time.Second},
		"concurrency": {Config{Concurrency: 4}, 4, 10 * time.Second},
		"rate":        {Config{CallsPerSecond: 0.5}, 1, 79 * time.Second},
		"burst":       {Config{CallsPerSecond: 0.5, Burst: 10}, 10, 61 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := newFixture(t, test.config)
				var mu sync.Mutex
				var inFlight, most int32
				f.cloud.Intercept(func(context.Context, recordingcloud.Call) error {
					mu.Lock()
					inFlight++
					most = max(most, inFlight)
					mu.Unlock()
					time.Sleep(time.Second)
					mu.Lock()
					inFlight--
					mu.Unlock()
					return nil
				})
				start := time.Now()
				var group sync.WaitGroup
				var failed atomic.Int32
				for i := range 40 {
					request := f.request
					request.ID = strings.Repeat("a", i+1)
					group.Go(func() {
						if _, err := f.provider.Ensure(t.Context(), request); err != nil {
							failed.Add(1)
						}
					})
				}
				group.Wait()
				expect(t, "failures", 0, failed.Load())
				expect(t, "calls in flight", test.inFlight, most)
				expect(t, "time on the fake clock", test.took, time.Since(start))
			})
		})
	}
}

func TestARateLimitedCallReturnsARetryError(t *testing.T) {
	f := newFixture(t, Config{CallsPerSecond: 0.001})
	f.ensure()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	err := f.provider.Delete(ctx, f.request.Balancer)
	if _, ok := errors.AsType[*provider.RetryError](err); !ok {
		t.Errorf("got %v, want to be told to wait", err)
	}
}
