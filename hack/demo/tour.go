package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/cli-runtime/pkg/printers"
	"k8s.io/client-go/tools/clientcmd"

	peering "github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset/typed/peering/v1alpha1"
)

var names = []string{"web-1", "web-2", "web-3"}

const manifest = `apiVersion: peering.peer-apiserver.io/v1alpha1
kind: LBBinding
metadata: {name: web}
spec:
  peerSelector: {matchLabels: {app: web}}
  ports: [{port: %d}]
`

type tour struct {
	programs
	client *peering.PeeringV1alpha1Client
	agents map[string]*program
	url    string
}

func (t *tour) startServer(ctx context.Context) error {
	port, err := t.freePort()
	if err != nil {
		return err
	}
	if _, err := t.start("peer-apiserver", "--standalone", "--data-dir", "data", "--secure-port", strconv.Itoa(port)); err != nil {
		return err
	}
	return await(ctx, "the server", func() error {
		config, err := clientcmd.BuildConfigFromFlags("", t.kubeconfig())
		if err != nil {
			return err
		}
		config.QPS = -1
		if t.client, err = peering.NewForConfig(config); err != nil {
			return err
		}
		return t.client.RESTClient().Get().AbsPath("/readyz").Do(ctx).Error()
	})
}

func (t *tour) startPeers(context.Context) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	if err := os.Symlink(self, filepath.Join(t.dir, "demo")); err != nil {
		return err
	}
	for _, name := range names {
		port, err := t.freePort()
		if err != nil {
			return err
		}
		kubeconfig, number := name+".kubeconfig", strconv.Itoa(port)
		if err := t.run("peer-apiserver", "issue", "peer", name, "--data-dir", "data", "--labels", "app=web", "--output", kubeconfig); err != nil {
			return err
		}
		t.agents[name], err = t.start("peer-agent", "--kubeconfig", kubeconfig, "--name", name, "--port", number, "--peer-version", "1.0", "--", "./demo", "serve", name, number)
		if err != nil {
			return err
		}
	}
	return nil
}

func (t *tour) bind(ctx context.Context) error {
	port, err := t.freePort()
	if err != nil {
		return err
	}
	t.url = fmt.Sprint("http://127.0.0.1:", port)
	binding := fmt.Sprintf(manifest, port)
	show(binding)
	if _, err := t.client.LBBindings("default").Patch(ctx, "web", types.ApplyPatchType, []byte(binding), metav1.PatchOptions{FieldManager: "demo"}); err != nil {
		return err
	}
	if err := t.awaitReady(ctx, 3); err != nil {
		return err
	}
	return errors.Join(t.table(ctx, "peerendpoints"), t.table(ctx, "lbbindings"))
}

func (t *tour) spread(context.Context) error { return t.expectAnswers(names...) }

func (t *tour) restartOne(ctx context.Context) error {
	loading, stopLoad := context.WithCancel(ctx)
	defer stopLoad()
	sent, failed := 0, make(chan error, 1)
	go func() {
		var err error
		for ; err == nil && loading.Err() == nil; time.Sleep(5 * time.Millisecond) {
			_, err = t.request()
			sent++
		}
		failed <- err
	}()

	old := t.agents["web-1"]
	fmt.Println("   $ kill", old.process.Pid)
	old.stop(syscall.SIGTERM)
	args := slices.Clone(old.args)
	args[slices.Index(args, "--peer-version")+1] = "2.0"
	if _, err := t.start(args...); err != nil {
		return err
	}
	if err := await(ctx, "web-1 to answer again", func() error {
		name, err := t.request()
		if err == nil && name != "web-1" {
			err = errors.New("the others answer")
		}
		return err
	}); err != nil {
		return err
	}
	stopLoad()
	if err := <-failed; err != nil {
		return fmt.Errorf("a request failed during the restart: %w", err)
	}
	fmt.Printf("   %d requests meanwhile, and none failed\n", sent)
	return nil
}

func (t *tour) loseOne(ctx context.Context) error {
	lost := t.agents["web-2"]
	fmt.Println("   $ kill -KILL", lost.process.Pid)
	lost.stop(syscall.SIGKILL)
	if err := await(ctx, "the lease to expire", func() error {
		peer, err := t.client.PeerEndpoints("default").Get(ctx, "web-2", metav1.GetOptions{})
		if err == nil && peer.Status.Lease.EndTime == nil {
			err = errors.New("it is still held")
		}
		return err
	}); err != nil {
		return err
	}
	if err := t.awaitReady(ctx, 2); err != nil {
		return err
	}
	return errors.Join(t.run("kubectl-peering", "status"), t.expectAnswers("web-1", "web-3"))
}

func (t *tour) awaitReady(ctx context.Context, count int32) error {
	return await(ctx, fmt.Sprint(count, " ready backends"), func() error {
		binding, err := t.client.LBBindings("default").Get(ctx, "web", metav1.GetOptions{})
		if err == nil && (binding.Status.Backends == nil || binding.Status.Backends.Ready != count) {
			err = fmt.Errorf("the status is %v", &binding.Status)
		}
		return err
	})
}

// table prints a resource as "kubectl get" would, from the server's Table response.
func (t *tour) table(ctx context.Context, resource string) error {
	data, err := t.client.RESTClient().Get().Namespace("default").Resource(resource).
		SetHeader("Accept", "application/json;as=Table;g=meta.k8s.io;v=v1").DoRaw(ctx)
	var table metav1.Table
	if err := errors.Join(err, json.Unmarshal(data, &table)); err != nil {
		return err
	}
	var text strings.Builder
	err = printers.NewTablePrinter(printers.PrintOptions{}).PrintObj(&table, &text)
	show("\n$ kubectl get " + resource + "\n" + text.String())
	return err
}

// request uses a new connection, so that net/http cannot hide a failure by retrying.
func (t *tour) request() (string, error) {
	client := &http.Client{Timeout: 10 * time.Second, Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get(t.url)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	name, err := io.ReadAll(response.Body)
	return string(name), err
}

func (t *tour) expectAnswers(want ...string) error {
	const requests = 30
	answers := map[string]int{}
	for range requests {
		name, err := t.request()
		if err != nil {
			return err
		}
		answers[name]++
	}
	got := slices.Sorted(maps.Keys(answers))
	fmt.Printf("   $ curl %s   # %d times\n", t.url, requests)
	for _, name := range got {
		fmt.Printf("   %s answered %d\n", name, answers[name])
	}
	if !slices.Equal(got, want) {
		return fmt.Errorf("the answers should have come from %v", want)
	}
	return nil
}
