//go:build e2e

package aggregated

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/kube-openapi/pkg/util/proto"
	"k8s.io/kube-openapi/pkg/validation/spec"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/informers"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// testTypedClient follows a peer's life through an informer, in each encoding.
func testTypedClient(t *testing.T, admin *framework.Client, namespace string) {
	for _, encoding := range []string{runtime.ContentTypeJSON, runtime.ContentTypeProtobuf} {
		config := rest.CopyConfig(admin.Config)
		config.ContentType, config.AcceptContentTypes = encoding, encoding
		client := framework.NewClient(t, config)
		peers := client.Peering.PeerEndpoints(namespace)

		peer := framework.StartBackend(t, "typed", framework.Loopback).Peer("typed")
		peer.Spec.Lease = &v1alpha1.LeasePolicy{DurationSeconds: 600}
		_, err := peers.Create(t.Context(), peer, metav1.CreateOptions{})
		framework.Must(t, err)

		ctx, cancel := context.WithTimeout(t.Context(), framework.Timeout)
		factory := informers.NewSharedInformerFactory(client.Clientset, 0)
		cache := factory.Peering().V1alpha1().PeerEndpoints().Lister().PeerEndpoints(namespace)
		factory.Start(ctx.Done())
		factory.WaitForCacheSync(ctx.Done())
		_, err = cache.Get(peer.Name)
		framework.Must(t, err)

		_, err = peers.CreateLease(ctx, peer.Name, &v1alpha1.PeerLease{Spec: v1alpha1.PeerLeaseSpec{Holder: "me"}}, metav1.CreateOptions{})
		framework.Must(t, err)
		framework.Eventually(t, "the holder in the informer", func() error {
			if cached, err := cache.Get(peer.Name); err != nil || cached.Status.Lease == nil || cached.Status.Lease.Holder != "me" {
				return fmt.Errorf("it has %+v, %w", cached, err)
			}
			return nil
		})
		framework.Must(t, peers.Delete(ctx, peer.Name, metav1.DeleteOptions{}))
		framework.Eventually(t, "the deletion in the informer", func() error {
			if _, err := cache.Get(peer.Name); err == nil {
				return errors.New("it still has the peer")
			}
			return nil
		})
		cancel()
		factory.Shutdown()
	}
}

// testOpenAPIV2 reads the document as Argo CD and Helm do. One bad definition in the host cluster's document
// would break them for every application.
func testOpenAPIV2(t *testing.T, client *framework.Client) {
	var swagger spec.Swagger
	var ours []string
	framework.Eventually(t, "our kinds in /openapi/v2", func() error {
		text, err := client.Raw(t.Context(), "/openapi/v2")
		if err != nil {
			return err
		}
		framework.Must(t, json.Unmarshal([]byte(text), &swagger))
		ours = nil
		for name, definition := range swagger.Definitions {
			if strings.Contains(fmt.Sprint(definition.Extensions["x-kubernetes-group-version-kind"]), "group:"+v1alpha1.GroupName+" kind:PeerEndpoint ") {
				ours = append(ours, name)
			}
		}
		if len(ours) != 1 {
			return fmt.Errorf("PeerEndpoint has the definitions %q", ours)
		}
		return nil
	})
	for name := range swagger.Definitions {
		if strings.ContainsAny(name, "/~") {
			t.Errorf("the definition %q cannot be referred to", name)
		}
	}
	document, err := client.Kube.Discovery().OpenAPISchema()
	framework.Must(t, err)
	models, err := proto.NewOpenAPIData(document)
	framework.Must(t, err)
	if models.LookupModel(ours[0]) == nil {
		t.Errorf("no model for %s", ours[0])
	}
}
