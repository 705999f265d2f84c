// Command mixed-version is a small aggregated API server whose replicas serve
// different versions of one API, and answer as one server through pkg/peerproxy.
//
// The replicas find each other through PeerEndpoints, so the host cluster needs
// peer-apiserver. docs/high-availability.md shows how to run it.
package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"

	"github.com/spf13/pflag"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	genericapiserver "k8s.io/apiserver/pkg/server"
	genericoptions "k8s.io/apiserver/pkg/server/options"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/component-base/compatibility"
	"k8s.io/component-base/metrics/legacyregistry"
	"k8s.io/component-base/version"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset"
	"github.com/peer-apiserver/peer-apiserver/pkg/heartbeat"
	"github.com/peer-apiserver/peer-apiserver/pkg/peerproxy"
)

type options struct {
	kubeconfig, namespace, name, address string
	versions                             []string
	proxy                                peerproxy.Config
	serving                              *genericoptions.SecureServingOptionsWithLoopback
}

func main() {
	o := options{serving: genericoptions.NewSecureServingOptions().WithLoopback()}
	pflag.StringVar(&o.kubeconfig, "kubeconfig", "", "Kubeconfig for the host cluster. Unset means the pod's service account.")
	pflag.StringVar(&o.namespace, "namespace", "default", "Namespace of the replicas' PeerEndpoints.")
	pflag.StringVar(&o.name, "name", "", "Name of this replica.")
	pflag.StringVar(&o.address, "advertise-address", "", "IP at which the other replicas reach this one.")
	pflag.StringSliceVar(&o.versions, "versions", versions, "API versions that this replica serves.")
	pflag.StringVar(&o.proxy.CAFile, "peer-ca-file", "", "CA of the replicas' certificates.")
	pflag.StringVar(&o.proxy.CertFile, "proxy-client-cert-file", "", "This replica's certificate.")
	pflag.StringVar(&o.proxy.KeyFile, "proxy-client-key-file", "", "Its private key.")
	o.serving.AddFlags(pflag.CommandLine)
	pflag.Parse()

	if err := run(genericapiserver.SetupSignalContext(), o); err != nil {
		fmt.Fprintln(os.Stderr, "mixed-version:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, o options) error {
	config, err := serverConfig(o)
	if err != nil {
		return err
	}
	hostCluster, err := clientcmd.BuildConfigFromFlags("", o.kubeconfig)
	if err != nil {
		return err
	}
	client, err := clientset.NewForConfig(hostCluster)
	if err != nil {
		return err
	}

	// This PeerEndpoint tells the other replicas where this one listens and which versions it serves.
	self := &v1alpha1.PeerEndpoint{
		ObjectMeta: metav1.ObjectMeta{Namespace: o.namespace, Name: o.name, Labels: map[string]string{"app": "mixed-version"}},
		Spec: v1alpha1.PeerEndpointSpec{
			Addresses: []string{o.address},
			Ports:     []v1alpha1.PeerPort{{Port: int32(o.serving.BindPort)}},
		},
	}
	for _, version := range o.versions {
		self.Spec.APIs = append(self.Spec.APIs, v1alpha1.PeerAPI{Group: group, Version: version, Resources: []string{resource}})
	}
	peers := client.PeeringV1alpha1().PeerEndpoints(o.namespace)
	beat, err := heartbeat.New(heartbeat.Config{Client: peers, Peer: self, Registration: heartbeat.Replace})
	if err != nil {
		return err
	}

	// The proxy wraps the API handler directly, so that it runs after authentication and authorization.
	// ApplyTo makes the server accept requests that other replicas have proxied.
	o.proxy.Client, o.proxy.Self = peers, self
	proxy, err := peerproxy.New(o.proxy)
	if err != nil {
		return err
	}
	config.BuildHandlerChainFunc = func(api http.Handler, config *genericapiserver.Config) http.Handler {
		return genericapiserver.DefaultBuildHandlerChain(proxy.WrapHandler(api), config)
	}
	proxy.RegisterMetrics(legacyregistry.MustRegister)
	if err := proxy.ApplyTo(config); err != nil {
		return err
	}

	server, err := config.Complete(nil).New("mixed-version", genericapiserver.NewEmptyDelegate())
	if err != nil {
		return err
	}
	if err := installAPI(server, o.name, o.versions); err != nil {
		return err
	}
	// Release the lease before the port closes, so that the other replicas stop proxying to this one first.
	release := make(chan error, 1)
	server.AddPostStartHookOrDie("join-replicas", func(genericapiserver.PostStartHookContext) error {
		go proxy.Run(ctx)
		go func() { release <- errors.Join(proxy.WaitForSync(ctx), beat.Run(ctx)) }()
		return nil
	})
	server.AddPreShutdownHookOrDie("leave-replicas", func() error { return <-release })
	return server.PrepareRun().RunWithContext(ctx)
}

// serverConfig configures an ordinary aggregated server, which delegates authentication and authorization to
// the host cluster.
func serverConfig(o options) (*genericapiserver.Config, error) {
	config := genericapiserver.NewConfig(codecs)
	config.EffectiveVersion = compatibility.NewEffectiveVersionFromString(version.DefaultKubeBinaryVersion, "", "")
	config.OpenAPIV3Config = openAPIConfig()
	authentication, authorization := genericoptions.NewDelegatingAuthenticationOptions(), genericoptions.NewDelegatingAuthorizationOptions()
	authentication.RemoteKubeConfigFile, authorization.RemoteKubeConfigFile = o.kubeconfig, o.kubeconfig
	if o.serving.ServerCert.CertKey.CertFile == "" {
		return nil, errors.New("--tls-cert-file is required")
	}
	if err := o.serving.ApplyTo(&config.SecureServing, &config.LoopbackClientConfig); err != nil {
		return nil, err
	}
	return config, errors.Join(
		authentication.ApplyTo(&config.Authentication, config.SecureServing, nil),
		authorization.ApplyTo(&config.Authorization),
	)
}
