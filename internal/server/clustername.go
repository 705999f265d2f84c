package server

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	clientv3 "go.etcd.io/etcd/client/v3"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/peer-apiserver/peer-apiserver/internal/atomicfile"
	"github.com/peer-apiserver/peer-apiserver/internal/httpproxy"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func (s *Server) resolveClusterName(ctx context.Context) (err error) {
	switch {
	case s.options.ClusterName != "":
		s.clusterName = s.options.ClusterName
	case s.host != nil:
		if err := persist(ctx, s.nameAfterHost); err != nil {
			return err
		}
	default:
		if s.clusterName, err = localClusterName(pki.Dir(s.options.DataDir)); err != nil {
			return err
		}
	}
	return s.store.claimClusterName(ctx, s.clusterName)
}

func (s *Server) nameAfterHost(ctx context.Context) error {
	namespace, err := s.host.client.CoreV1().Namespaces().Get(ctx, metav1.NamespaceSystem, metav1.GetOptions{})
	if err != nil {
		return fmt.Errorf("read the host's kube-system namespace for the default --cluster-name: %w", err)
	}
	s.clusterName = string(namespace.UID)
	return nil
}

// localClusterName is kept beside the authorities and not in etcd, so that
// balancers are adopted again after the storage is wiped.
func localClusterName(dir string) (string, error) {
	path := filepath.Join(dir, "cluster-name")
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		name := string(uuid.NewUUID())
		return name, atomicfile.Write(path, []byte(name+"\n"), 0o644)
	}
	name := strings.TrimSpace(string(bytes.TrimPrefix(data, []byte("\ufeff"))))
	if err == nil && name == "" {
		err = fmt.Errorf("%s is empty; restore it, or give --cluster-name", path)
	}
	return name, err
}

// claimClusterName records the name, unless bindings exist under another: their
// balancers would all be made a second time, and the first ones leaked.
func (s *store) claimClusterName(ctx context.Context, name string) error {
	key := s.key("cluster-name")
	var response *clientv3.TxnResponse
	if err := persist(ctx, func(ctx context.Context) (err error) {
		response, err = s.control.Txn(ctx).Then(
			clientv3.OpGet(key),
			clientv3.OpGet(s.key(v1alpha1.GroupName, lbBindings)+"/", clientv3.WithPrefix(), clientv3.WithCountOnly()),
		).Commit()
		if err != nil {
			err = fmt.Errorf("cannot reach etcd at %s: %w", strings.Join(s.control.Endpoints(), ", "), err)
			if s.embedded == nil {
				err = httpproxy.ExplainGRPC(err, s.control.Endpoints()[0])
			}
		}
		return err
	}); err != nil {
		return err
	}
	stored, bindings := response.Responses[0].GetResponseRange().Kvs, response.Responses[1].GetResponseRange().Count
	if len(stored) > 0 {
		previous := string(stored[0].Value)
		if previous == name {
			return nil
		}
		if bindings > 0 {
			return fmt.Errorf("the cluster name is %q, but %d LBBindings were made under %q: start with --cluster-name=%s, and delete them first if the name must change",
				name, bindings, previous, previous)
		}
	}
	return persist(ctx, func(ctx context.Context) error {
		_, err := s.control.Put(ctx, key, name)
		return err
	})
}
