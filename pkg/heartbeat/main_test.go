package heartbeat_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"testing"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/internal/server"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset"
	"github.com/peer-apiserver/peer-apiserver/pkg/heartbeat"
)

// api reaches the real server that the tests and examples share.
var (
	api         clientset.Interface
	adminConfig *rest.Config
)

// connect stands for clientset.NewForConfigOrDie(config).PeeringV1alpha1().PeerEndpoints(namespace).
func connect(namespace string) heartbeat.Client {
	return api.PeeringV1alpha1().PeerEndpoints(namespace)
}

func TestMain(m *testing.M) {
	klog.SetSlogLogger(slog.New(slog.DiscardHandler))
	if err := withServer(m.Run); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func withServer(run func() int) error {
	dir, err := os.MkdirTemp("", "heartbeat")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	o := options.New()
	o.Standalone, o.DataDir = true, dir
	if o.API.SecureServing.Listener, err = net.Listen("tcp", "127.0.0.1:0"); err != nil {
		return err
	}
	ctx, stop := context.WithTimeout(context.Background(), 5*time.Minute)
	defer stop()
	completed, err := o.Complete()
	if err != nil {
		return err
	}
	running, err := server.New(ctx, completed)
	if err != nil {
		return err
	}
	stopped := make(chan error, 1)
	go func() { stopped <- running.Run(ctx); stop() }()
	if err := running.WaitReady(ctx); err != nil {
		return errors.Join(err, <-stopped)
	}
	config, err := clientcmd.BuildConfigFromFlags("", datadir.AdminKubeconfig(dir))
	if err != nil {
		return err
	}
	config.QPS = -1
	api, adminConfig = clientset.NewForConfigOrDie(config), config
	run() // which records the exit status
	stop()
	return <-stopped
}
