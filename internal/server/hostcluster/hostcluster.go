// Package hostcluster connects the server to the host cluster, which is the Kubernetes cluster
// that aggregates it: clients, admission set-up, and the CAs that the two exchange.
package hostcluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	mutatingpolicy "k8s.io/apiserver/pkg/admission/plugin/policy/mutating"
	validatingpolicy "k8s.io/apiserver/pkg/admission/plugin/policy/validating"
	genericoptions "k8s.io/apiserver/pkg/server/options"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/httpproxy"
	"github.com/peer-apiserver/peer-apiserver/internal/server/hostadmission"
	"github.com/peer-apiserver/peer-apiserver/internal/version"
)

// Cluster has the clients for the host cluster.
type Cluster struct {
	Config *rest.Config
	Client kubernetes.Interface
	// Reviews is for SubjectAccessReviews, which have their own kubeconfig flag and timeout.
	Reviews kubernetes.Interface
}

// New loads the kubeconfigs, and makes --kubeconfig the default of those for
// delegated authentication and authorization. It makes no request.
func New(api *genericoptions.RecommendedOptions) (c *Cluster, err error) {
	kubeconfig := api.CoreAPI.CoreAPIKubeconfigPath
	api.Authentication.RemoteKubeConfigFile = cmp.Or(api.Authentication.RemoteKubeConfigFile, kubeconfig)
	api.Authorization.RemoteKubeConfigFile = cmp.Or(api.Authorization.RemoteKubeConfigFile, kubeconfig)
	c = &Cluster{}
	if c.Config, c.Client, err = newClient(kubeconfig, 0); err != nil {
		return nil, err
	}
	_, c.Reviews, err = newClient(api.Authorization.RemoteKubeConfigFile, api.Authorization.ClientTimeout)
	return c, err
}

// newClient sets no client-side rate limit: the host cluster's priority and fairness does
// that job, and client-go's default of 5 requests a second would slow every balancer down.
func newClient(kubeconfig string, timeout time.Duration) (config *rest.Config, client kubernetes.Interface, err error) {
	if kubeconfig == "" {
		config, err = rest.InClusterConfig()
	} else {
		config, err = clientcmd.BuildConfigFromFlags("", kubeconfig)
	}
	if errors.Is(err, rest.ErrNotInCluster) {
		return nil, nil, errors.New("no host cluster: give --kubeconfig, run in a pod, or use --standalone")
	} else if err != nil {
		return nil, nil, fmt.Errorf("credentials for the host cluster: %w", err)
	}
	config.QPS, config.Timeout = -1, timeout
	config.UserAgent = "peer-apiserver/" + version.String()
	httpproxy.NameInErrors(config)
	protobuf := rest.CopyConfig(config)
	protobuf.ContentType = runtime.ContentTypeProtobuf
	client, err = kubernetes.NewForConfig(protobuf)
	return config, client, err
}

// ConfigureAdmission gives the admission plugins their clients, and turns off those whose API
// the host cluster is too old to serve. They would wait for it for ever, and refuse every write.
func (c *Cluster) ConfigureAdmission(ctx context.Context, api *genericoptions.RecommendedOptions) error {
	dynamicClient, err := dynamic.NewForConfig(c.Config)
	if err != nil {
		return err
	}
	hostadmission.Connect(api, c.Client, dynamicClient)
	var served metav1.APIResourceList
	err = c.Client.Discovery().RESTClient().Get().AbsPath("/apis/admissionregistration.k8s.io/v1").Do(ctx).Into(&served)
	if err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("cannot reach the host cluster at %s: %w", c.Config.Host, err)
	}
	for plugin, resource := range map[string]string{
		mutatingpolicy.PluginName:   "mutatingadmissionpolicies",
		validatingpolicy.PluginName: "validatingadmissionpolicies",
	} {
		if !slices.ContainsFunc(served.APIResources, func(r metav1.APIResource) bool { return r.Name == resource }) {
			klog.FromContext(ctx).V(1).Info("The host cluster does not serve this admission plugin's API, so it is off", "plugin", plugin)
			api.Admission.DefaultOffPlugins.Insert(plugin)
		}
	}
	return nil
}

// UID identifies the host cluster by its kube-system namespace.
func (c *Cluster) UID(ctx context.Context) (string, error) {
	namespace, err := c.Client.CoreV1().Namespaces().Get(ctx, metav1.NamespaceSystem, metav1.GetOptions{})
	if err != nil {
		return "", fmt.Errorf("read the host cluster's kube-system namespace for the default --cluster-name: %w", err)
	}
	return string(namespace.UID), nil
}
