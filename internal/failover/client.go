package failover

import (
	"context"
	"net/http"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/gentype"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset/scheme"
)

// Client is a heartbeat.Client. It replaces the generated clientset, which
// would double the size of the agent's binary.
type Client struct {
	*gentype.ClientWithList[*v1alpha1.PeerEndpoint, *v1alpha1.PeerEndpointList]
}

const resource = "peerendpoints"

// NewClient returns a client with a Transport of its own. With no servers, it uses config.Host.
func NewClient(config *rest.Config, servers []string, namespace string) (*Client, error) {
	transport, err := New(config, servers)
	if err != nil {
		return nil, err
	}
	return transport.Client(namespace)
}

// Client returns a client for the PeerEndpoints of one namespace.
func (t *Transport) Client(namespace string) (*Client, error) {
	server := t.URLs()[0]
	client, err := rest.RESTClientForConfigAndClient(&rest.Config{
		Host:          server.Scheme + "://" + server.Host,
		APIPath:       "/apis",
		ContentConfig: rest.ContentConfig{GroupVersion: &v1alpha1.SchemeGroupVersion, NegotiatedSerializer: scheme.Codecs.WithoutConversion()},
		QPS:           -1, // the heartbeat paces itself
	}, &http.Client{Transport: t})
	if err != nil {
		return nil, err
	}
	return &Client{gentype.NewClientWithList(resource, client, scheme.ParameterCodec, namespace,
		func() *v1alpha1.PeerEndpoint { return &v1alpha1.PeerEndpoint{} },
		func() *v1alpha1.PeerEndpointList { return &v1alpha1.PeerEndpointList{} },
		gentype.PrefersProtobuf[*v1alpha1.PeerEndpoint](),
	)}, nil
}

// CreateLease sends one heartbeat. It leaves retries to the caller, who knows how long the lease lasts.
func (c *Client) CreateLease(ctx context.Context, name string, lease *v1alpha1.PeerLease, options metav1.CreateOptions) (*v1alpha1.PeerLease, error) {
	answer := &v1alpha1.PeerLease{}
	err := c.GetClient().Post().UseProtobufAsDefault().Namespace(c.GetNamespace()).Resource(resource).Name(name).SubResource("lease").
		VersionedParams(&options, scheme.ParameterCodec).Body(lease).MaxRetries(0).Do(ctx).Into(answer)
	return answer, err
}
