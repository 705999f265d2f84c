// Package targets serves lbbindings/NAME/targets: the peers that a binding selects, in the format
// of Prometheus' HTTP service discovery.
//
// Each replica answers from its own watch cache. Monitoring matters most during an outage, so once
// that is filled a request needs neither the leader, the binding's provider nor etcd.
package targets

import (
	"context"
	"net/http"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metainternalversion "k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/endpoints/handlers/responsewriters"
	"k8s.io/apiserver/pkg/registry/rest"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/membership"
	"github.com/peer-apiserver/peer-apiserver/internal/server/scheme"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// Subresource is the last element of the path.
const Subresource = "targets"

// fromCache is the resourceVersion that lets the watch cache answer. Until the cache is filled it
// refuses lists, so an empty list always means that there are no peers.
const fromCache = "0"

// Storage is the subresource's REST storage. It is a Connecter and not a Getter, because the
// answer is a bare JSON list, which is no API object and has no other encoding to negotiate.
type Storage struct {
	// Bindings and Peers are the storage of lbbindings and peerendpoints.
	Bindings rest.Getter
	Peers    rest.Lister
}

var _ rest.Connecter = Storage{}

// New implements rest.Storage. As for pods/log, discovery shows the kind of the parent.
func (Storage) New() runtime.Object { return &peering.LBBinding{} }

// Destroy implements rest.Storage.
func (Storage) Destroy() {}

// ConnectMethods implements rest.Connecter.
func (Storage) ConnectMethods() []string { return []string{http.MethodGet} }

// NewConnectOptions implements rest.Connecter. There is no options object: the handler reads the query.
func (Storage) NewConnectOptions() (runtime.Object, bool, string) { return nil, false, "" }

// Connect implements rest.Connecter.
func (s Storage) Connect(ctx context.Context, name string, _ runtime.Object, responder rest.Responder) (http.Handler, error) {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		groups, err := s.list(ctx, name, req.URL.RawQuery)
		if err != nil {
			responder.Error(err)
			return
		}
		responsewriters.WriteRawJSON(http.StatusOK, groups, w)
	}), nil
}

// list reads only in the namespace of ctx, which is the one that the request was authorized for.
func (s Storage) list(ctx context.Context, name, query string) ([]group, error) {
	port, err := parsePort(query)
	if err != nil {
		return nil, apierrors.NewBadRequest(err.Error())
	}
	binding, err := s.getBinding(ctx, name)
	if err != nil {
		return nil, err
	}
	if binding.Spec.NodeSelector != nil {
		// Nodes belong to no namespace, so the right to read a binding must not reveal their labels.
		return nil, apierrors.NewBadRequest("this binding selects Nodes and not peers; discover those with Prometheus' kubernetes_sd_configs and the role node")
	}
	peers, err := s.listPeers(ctx, binding)
	if err != nil {
		return nil, err
	}
	return groupsOf(binding, peers, port), nil
}

func (s Storage) getBinding(ctx context.Context, name string) (*v1alpha1.LBBinding, error) {
	stored, err := s.Bindings.Get(ctx, name, &metav1.GetOptions{ResourceVersion: fromCache})
	if err != nil {
		return nil, err
	}
	binding := &v1alpha1.LBBinding{}
	return binding, scheme.Scheme.Convert(stored, binding, nil)
}

// listPeers returns the selected peers. They share memory with the cache, and must not be changed.
func (s Storage) listPeers(ctx context.Context, binding *v1alpha1.LBBinding) ([]v1alpha1.PeerEndpoint, error) {
	_, selector := membership.SelectorOf(binding.Namespace, &binding.Spec)
	stored, err := s.Peers.List(ctx, &metainternalversion.ListOptions{LabelSelector: selector, ResourceVersion: fromCache})
	if err != nil {
		return nil, err
	}
	var peers v1alpha1.PeerEndpointList
	if err := scheme.Scheme.Convert(stored, &peers, nil); err != nil {
		return nil, err
	}
	return peers.Items, nil
}
