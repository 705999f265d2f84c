// Package embedded runs etcd inside the server, on a unix socket in the data
// directory, and backs it up and restores it. Package cluster joins several of them.
package embedded

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/logutil"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/storage"
	"go.etcd.io/raft/v3/raftpb"
	"go.uber.org/zap"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
)

const (
	// DefaultName is that of a member which is given none.
	DefaultName = "default"
	// lonePeerURL stands in for the URL of a member that is given none. Nothing listens there.
	lonePeerURL = "http://localhost:2380"
	// MemberServerName is in the certificate of every member. They are trusted as a group, because their addresses change.
	MemberServerName = "etcd.peer-apiserver.io"

	// A lone member has these timings too, so that it needs no restart when another joins. With an
	// election timeout above 1.3 s, etcd would stretch 2 s leases to 3 s.
	tickMilliseconds, electionMilliseconds = 50, 1000
	// maxSocketPath is below the limit on a unix socket's path on every supported system.
	maxSocketPath = 100
)

// Config describes a member. Only DataDir is required.
type Config struct {
	// DataDir is the server's, and the caller must have locked it.
	DataDir string
	Name    string
	// APIAddress is the host and port of the replica's API. etcd keeps it as the member's client URL.
	APIAddress string
	// PeerURL is where other members reach this one. With it, the data directory must have
	// datadir.MemberCredential and datadir.MemberCA.
	PeerURL string
	// JoinPeerURLs has every member by name. It is only for the first start of a member that was added to a cluster.
	JoinPeerURLs map[string]string

	// forceAlone removes all other members from the data.
	forceAlone bool
	quotaBytes int64
}

// Etcd is a running embedded etcd.
type Etcd struct {
	// Server is for what no client can do: to manage the members before there is a quorum.
	Server *etcdserver.EtcdServer

	etcd     *embed.Etcd
	socket   string
	logLevel zap.AtomicLevel
	// scratch is a temporary directory for the socket, if the data directory's path is too long
	// for one. link is then the symbolic link to it in the data directory.
	scratch, link string
}

// Start runs a lone member, and waits until it serves.
func Start(ctx context.Context, dataDir string) (*Etcd, error) {
	return start(ctx, Config{DataDir: dataDir})
}

func start(ctx context.Context, config Config) (*Etcd, error) {
	e, err := Launch(ctx, config)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, 5*time.Minute, errors.New("not ready after 5 minutes"))
	defer cancel()
	if err := e.AwaitReady(ctx); err != nil {
		e.Close()
		return nil, fmt.Errorf("embedded etcd in %s: %w", datadir.Etcd(config.DataDir), err)
	}
	return e, nil
}

// Launch starts a member, and does not wait for a quorum. It listens for no other member.
func Launch(ctx context.Context, c Config) (*Etcd, error) {
	e := &Etcd{logLevel: zap.NewAtomicLevelAt(zap.ErrorLevel)}
	if _, err := os.Lstat(datadir.EtcdSocket(c.DataDir)); err == nil {
		klog.FromContext(ctx).Info("The last run did not shut down cleanly; recovering its acknowledged writes from etcd's log", "dataDir", c.DataDir)
	}
	if err := e.placeSocket(c.DataDir); err != nil {
		return nil, fmt.Errorf("embedded etcd: %w", err)
	}
	logConfig := logutil.DefaultZapLoggerConfig
	logConfig.Level, logConfig.DisableStacktrace = e.logLevel, true
	logger, err := logConfig.Build()
	if err == nil {
		e.etcd, err = embed.StartEtcd(c.forEtcd(e.socket, logger.Named("etcd")))
	}
	if err != nil {
		e.Close()
		return nil, fmt.Errorf("embedded etcd in %s: %w", datadir.Etcd(c.DataDir), err)
	}
	e.Server = e.etcd.Server
	return e, nil
}

func (c Config) forEtcd(socket string, logger *zap.Logger) *embed.Config {
	config := embed.NewConfig()
	config.Name, config.Dir = cmp.Or(c.Name, DefaultName), datadir.Etcd(c.DataDir)
	config.QuotaBackendBytes = cmp.Or(c.quotaBytes, storage.DefaultQuotaBytes)
	config.ZapLoggerBuilder = embed.NewZapLoggerBuilder(logger)
	config.TickMs, config.ElectionMs = tickMilliseconds, electionMilliseconds
	config.EnableGRPCGateway = false
	config.ListenClientUrls = []url.URL{{Scheme: "unix", Path: socket}}
	config.AdvertiseClientUrls = config.ListenClientUrls
	if c.APIAddress != "" {
		config.AdvertiseClientUrls = []url.URL{{Scheme: "https", Host: c.APIAddress}}
	}

	// By default etcd listens for other members on an unauthenticated TCP port.
	config.ListenPeerUrls = nil
	if c.PeerURL != "" {
		// A member that has missed this one's join learns the URL from its messages.
		config.AdvertisePeerUrls = []url.URL{{Scheme: "https", Host: strings.TrimPrefix(c.PeerURL, "https://")}}
		config.PeerTLSInfo = peerTLS(c.DataDir)
	}
	// etcd's own checks refuse any change for 5 s after the last one. Package cluster makes its own.
	config.StrictReconfigCheck = false
	config.ForceNewCluster = c.forceAlone
	config.InitialCluster = config.Name + "=" + cmp.Or(c.PeerURL, lonePeerURL)
	if len(c.JoinPeerURLs) > 0 {
		var members []string
		for name, peerURL := range c.JoinPeerURLs {
			members = append(members, name+"="+peerURL)
		}
		config.InitialCluster, config.ClusterState = strings.Join(members, ","), embed.ClusterStateFlagExisting
	}
	return config
}

// ErrStopped means that etcd has stopped by itself.
var ErrStopped = errors.New("the embedded etcd stopped; its log above says why")

// AwaitReady returns nil once the member has reached a quorum and serves its socket.
func (e *Etcd) AwaitReady(ctx context.Context) error {
	ticker := time.NewTicker(10 * time.Millisecond)
	defer ticker.Stop()
	for {
		select {
		case <-e.Server.ReadyNotify():
			return nil
		case <-e.Server.StopNotify():
			return ErrStopped
		case err := <-e.etcd.Err():
			return errors.Join(ErrStopped, err)
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-ticker.C:
			e.electSelfIfAlone(ctx)
		}
	}
}

// electSelfIfAlone spares a lone member the wait for an election timeout, with raft's message for "campaign now".
func (e *Etcd) electSelfIfAlone(ctx context.Context) {
	if self := uint64(e.Server.MemberID()); e.Server.Lead() == 0 && e.Server.AppliedIndex() > 0 && len(e.Server.Cluster().Members()) == 1 {
		// A new leader logs an error if the store has no term yet.
		e.Server.Backend().ForceCommit()
		_ = e.Server.Process(ctx, &raftpb.Message{Type: raftpb.MsgTimeoutNow.Enum(), From: &self, To: &self}) // The timeout still comes.
	}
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

// Close stops etcd.
func (e *Etcd) Close() {
	if e.etcd != nil {
		// etcd logs the closing of its own listeners as errors.
		e.logLevel.SetLevel(zap.PanicLevel)
		select {
		case <-e.Server.ReadyNotify():
		default:
			e.Server.HardStop() // Close would wait for a quorum.
		}
		e.etcd.Close()
	}
	if e.scratch != "" {
		_, _ = os.Remove(e.link), os.RemoveAll(e.scratch)
	}
}
