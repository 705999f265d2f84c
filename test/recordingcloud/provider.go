package recordingcloud

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	cloudprovider "k8s.io/cloud-provider"
	"sigs.k8s.io/yaml"
)

// Name is the name of the cloud provider, and the scheme of its provider IDs.
const Name = "recording"

// Config says where the Cloud is. With no URL it is in the provider's own process.
type Config struct {
	// URL is where another process serves a Cloud.
	URL string `json:"url,omitempty"`

	// Listen is an address at which to serve the process's own Cloud.
	Listen string `json:"listen,omitempty"`

	// Latency is how long each call to the process's own Cloud takes.
	Latency metav1.Duration `json:"latency,omitzero"`
}

func init() {
	cloudprovider.RegisterCloudProvider(Name, open)
}

func open(file io.Reader) (cloudprovider.Interface, error) {
	var config Config
	if file != nil {
		text, err := io.ReadAll(file)
		if err != nil {
			return nil, err
		}
		if err := yaml.UnmarshalStrict(text, &config); err != nil {
			return nil, err
		}
	}
	if config.URL != "" {
		return provider{remote(config.URL).do}, nil
	}
	cloud := New()
	if latency := config.Latency.Duration; latency > 0 {
		cloud.Intercept(func(context.Context, Call) error {
			time.Sleep(latency)
			return nil
		})
	}
	if config.Listen != "" {
		listener, err := net.Listen("tcp", config.Listen)
		if err != nil {
			return nil, err
		}
		go func() { _ = http.Serve(listener, cloud.Handler()) }()
	}
	return cloud.Provider(), nil
}

// Provider returns a cloud provider that calls c directly.
func (c *Cloud) Provider() cloudprovider.Interface { return provider{c.do} }

type provider struct {
	do func(context.Context, Call) (reply, error)
}

func (provider) Initialize(cloudprovider.ControllerClientBuilder, <-chan struct{}) {}

func (provider) ProviderName() string                               { return Name }
func (provider) HasClusterID() bool                                 { return true }
func (p provider) LoadBalancer() (cloudprovider.LoadBalancer, bool) { return p, true }
func (p provider) InstancesV2() (cloudprovider.InstancesV2, bool)   { return p, true }
func (provider) Instances() (cloudprovider.Instances, bool)         { return nil, false }
func (provider) Zones() (cloudprovider.Zones, bool)                 { return nil, false }
func (provider) Clusters() (cloudprovider.Clusters, bool)           { return nil, false }
func (provider) Routes() (cloudprovider.Routes, bool)               { return nil, false }

func (provider) GetLoadBalancerName(_ context.Context, _ string, service *corev1.Service) string {
	return cloudprovider.DefaultLoadBalancerName(service)
}

func (p provider) GetLoadBalancer(ctx context.Context, cluster string, service *corev1.Service) (*corev1.LoadBalancerStatus, bool, error) {
	reply, err := p.do(ctx, Call{Verb: Get, Cluster: cluster, Service: service})
	return reply.Status, reply.Status != nil, err
}

func (p provider) EnsureLoadBalancer(ctx context.Context, cluster string, service *corev1.Service, nodes []*corev1.Node) (*corev1.LoadBalancerStatus, error) {
	reply, err := p.do(ctx, Call{Verb: Ensure, Cluster: cluster, Service: service, Nodes: nodes})
	return reply.Status, err
}

func (p provider) UpdateLoadBalancer(ctx context.Context, cluster string, service *corev1.Service, nodes []*corev1.Node) error {
	_, err := p.do(ctx, Call{Verb: Update, Cluster: cluster, Service: service, Nodes: nodes})
	return err
}

func (p provider) EnsureLoadBalancerDeleted(ctx context.Context, cluster string, service *corev1.Service) error {
	_, err := p.do(ctx, Call{Verb: Delete, Cluster: cluster, Service: service})
	return err
}

func (p provider) instance(ctx context.Context, node *corev1.Node) (*Instance, error) {
	reply, err := p.do(ctx, Call{Verb: Describe, ProviderID: node.Spec.ProviderID})
	return reply.Instance, err
}

func (p provider) InstanceExists(ctx context.Context, node *corev1.Node) (bool, error) {
	instance, err := p.instance(ctx, node)
	return instance != nil, err
}

func (p provider) InstanceShutdown(ctx context.Context, node *corev1.Node) (bool, error) {
	instance, err := p.instance(ctx, node)
	return instance != nil && instance.Stopped, err
}

func (p provider) InstanceMetadata(ctx context.Context, node *corev1.Node) (*cloudprovider.InstanceMetadata, error) {
	instance, err := p.instance(ctx, node)
	if err != nil {
		return nil, err
	}
	if instance == nil {
		return nil, fmt.Errorf("%s: %w", node.Spec.ProviderID, cloudprovider.InstanceNotFound)
	}
	return &cloudprovider.InstanceMetadata{ProviderID: node.Spec.ProviderID, Zone: instance.Zone, Region: instance.Region, InstanceType: instance.Type}, nil
}
