// Package embedded runs etcd inside the server, on a unix socket in the data
// directory, and backs it up and restores it.
package embedded

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/logutil"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/storage"
	"go.uber.org/zap"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
)

const (
	memberName = "default"
	// peerURL only names the single member; nothing listens there.
	peerURL = "http://localhost:2380"
	// maxSocketPath is below the limit on a unix socket's path on every supported system.
	maxSocketPath = 100
)

// Etcd is a running embedded etcd.
type Etcd struct {
	etcd     *embed.Etcd
	socket   string
	logLevel zap.AtomicLevel
	// scratch is a temporary directory for the socket, if the data directory's path is too long
	// for one. link is then the symbolic link to it in the data directory.
	scratch, link string
}

// Start runs etcd in a data directory that the caller has locked.
func Start(ctx context.Context, dataDir string) (*Etcd, error) {
	return start(ctx, dataDir, storage.DefaultQuotaBytes)
}

func start(ctx context.Context, dataDir string, quotaBytes int64) (*Etcd, error) {
	e := &Etcd{logLevel: zap.NewAtomicLevelAt(zap.ErrorLevel)}
	if _, err := os.Lstat(datadir.EtcdSocket(dataDir)); err == nil {
		klog.FromContext(ctx).Info("The last run did not shut down cleanly; recovering its acknowledged writes from etcd's log", "dataDir", dataDir)
	}
	if err := e.placeSocket(dataDir); err != nil {
		return nil, fmt.Errorf("embedded etcd: %w", err)
	}
	config := embed.NewConfig()
	config.Name = memberName
	config.Dir = datadir.Etcd(dataDir)
	config.QuotaBackendBytes = quotaBytes
	logConfig := logutil.DefaultZapLoggerConfig
	logConfig.Level, logConfig.DisableStacktrace = e.logLevel, true
	logger, err := logConfig.Build()
	if err != nil {
		return nil, err
	}
	config.ZapLoggerBuilder = embed.NewZapLoggerBuilder(logger.Named("etcd"))
	config.ListenClientUrls = []url.URL{{Scheme: "unix", Path: e.socket}}
	config.AdvertiseClientUrls = config.ListenClientUrls
	// By default etcd listens for other members on an unauthenticated TCP port.
	config.ListenPeerUrls = nil
	config.InitialCluster = memberName + "=" + peerURL
	config.EnableGRPCGateway = false
	// A single member still waits for an election timeout before it serves, so keep that short.
	config.TickMs, config.ElectionMs = 50, 250

	if e.etcd, err = embed.StartEtcd(config); err != nil {
		e.Close()
		return nil, fmt.Errorf("embedded etcd in %s: %w", config.Dir, err)
	}
	select {
	case <-e.etcd.Server.ReadyNotify():
		return e, nil
	case err = <-e.etcd.Err():
	case <-ctx.Done():
		err = ctx.Err()
	case <-time.After(5 * time.Minute):
		err = errors.New("not ready after 5 minutes")
	}
	e.Close()
	return nil, fmt.Errorf("embedded etcd in %s: %w", config.Dir, err)
}

// placeSocket picks a path that only this user can reach: etcd asks for no credentials.
func (e *Etcd) placeSocket(dataDir string) error {
	link, err := filepath.Abs(datadir.EtcdSocket(dataDir))
	if err != nil {
		return err
	}
	dir := filepath.Dir(link)
	if err := errors.Join(os.MkdirAll(dir, 0o700), os.Chmod(dir, 0o700), os.RemoveAll(link)); err != nil {
		return err
	}
	// Clients take the path as part of a URL, so it must not need escaping either.
	if len(link) <= maxSocketPath && (&url.URL{Path: link}).EscapedPath() == link {
		e.socket = link
		return nil
	}
	if e.scratch, err = os.MkdirTemp("", "peer-apiserver-"); err != nil {
		return err
	}
	e.socket, e.link = filepath.Join(e.scratch, "etcd.sock"), link
	return os.Symlink(e.socket, link)
}

// Endpoint is what clients dial. The in-process client is no substitute: it breaks
// WatchList and consistent reads from the watch cache.
func (e *Etcd) Endpoint() string { return "unix://" + e.socket }

// Stopped is closed if etcd stops, by Close or by itself.
func (e *Etcd) Stopped() <-chan struct{} { return e.etcd.Server.StopNotify() }

// Close stops etcd.
func (e *Etcd) Close() {
	if e.etcd != nil {
		// etcd logs the closing of its own listeners as errors.
		e.logLevel.SetLevel(zap.PanicLevel)
		e.etcd.Close()
	}
	if e.scratch != "" {
		_, _ = os.Remove(e.link), os.RemoveAll(e.scratch)
	}
}
