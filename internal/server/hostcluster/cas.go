package hostcluster

import (
	"bytes"
	"context"
	"encoding/json"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/dynamiccertificates"
	genericoptions "k8s.io/apiserver/pkg/server/options"
	"k8s.io/client-go/util/retry"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	// caBundlePeriod is how soon a new or replaced APIService gets its caBundle.
	caBundlePeriod = 5 * time.Second
	// updateTimeout bounds one read and write of the APIService or the CA Secret.
	updateTimeout = 30 * time.Second
	// clientCATimeout bounds the wait for the host cluster's client CAs at start-up.
	clientCATimeout = 5 * time.Second
)

// apiService is the part of an APIService that the server writes.
type apiService struct {
	Spec struct {
		CABundle []byte `json:"caBundle"`
	} `json:"spec"`
}

// KeepCABundle keeps the serving CA in the APIService's caBundle until ctx ends. Every replica
// runs it, not just the leader: the host cluster cannot reach any of them until one succeeds.
func (c *Cluster) KeepCABundle(ctx context.Context, servingCA []byte) {
	var lastFailure string
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		ctx, cancel := context.WithTimeout(ctx, updateTimeout)
		defer cancel()
		switch err := c.injectCABundle(ctx, servingCA); {
		case err == nil:
			lastFailure = ""
		case err.Error() != lastFailure:
			lastFailure = err.Error()
			klog.FromContext(ctx).Error(err, "Cannot set the caBundle of the APIService")
		}
	}, caBundlePeriod)
}

func (c *Cluster) injectCABundle(ctx context.Context, servingCA []byte) error {
	path := "/apis/apiregistration.k8s.io/v1/apiservices/" + v1alpha1.SchemeGroupVersion.Version + "." + v1alpha1.GroupName
	client := c.Client.Discovery().RESTClient()
	data, err := client.Get().AbsPath(path).SetHeader("Accept", "application/json").DoRaw(ctx)
	if err != nil {
		return err
	}
	var service apiService
	if err := json.Unmarshal(data, &service); err != nil {
		return err
	}
	if bytes.Equal(service.Spec.CABundle, servingCA) {
		return nil
	}
	service.Spec.CABundle = servingCA
	patch, err := json.Marshal(service)
	if err != nil {
		return err
	}
	return client.Patch(types.MergePatchType).AbsPath(path).Body(patch).Do(ctx).Error()
}

// ShareCAs makes replicas agree on one set of CAs through a Secret. The CAs in the Secret
// win, and those that it lacks are added from own. If replicas race, the first write wins
// and the others read again.
func (c *Cluster) ShareCAs(ctx context.Context, own pki.Set, namespace, name string) (agreed pki.Set, err error) {
	ctx, cancel := context.WithTimeout(ctx, updateTimeout)
	defer cancel()
	secrets := c.Client.CoreV1().Secrets(namespace)
	lostRace := func(err error) bool { return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) }
	err = retry.OnError(retry.DefaultRetry, lostRace, func() error {
		secret, err := secrets.Get(ctx, name, metav1.GetOptions{})
		absent := apierrors.IsNotFound(err)
		if absent {
			secret = &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: name}}
		} else if err != nil {
			return err
		}
		if secret.Data == nil {
			secret.Data = map[string][]byte{}
		}
		var changed bool
		if agreed, changed, err = own.MergeInto(secret.Data, time.Now()); err != nil {
			return err
		}
		if absent {
			_, err = secrets.Create(ctx, secret, metav1.CreateOptions{})
		} else if changed {
			_, err = secrets.Update(ctx, secret, metav1.UpdateOptions{})
		}
		return err
	})
	return agreed, err
}

// startedCAs is a CA provider that is running already.
type startedCAs struct {
	dynamiccertificates.CAContentProvider
	dynamiccertificates.ControllerRunner
}

// Run does nothing, so that k8s.io/apiserver does not start the provider a second time.
func (startedCAs) Run(context.Context, int) {}

// LoadClientCAs starts following the CAs of the host cluster's users and front proxy, until
// stop is called, and waits for them to load. k8s.io/apiserver would load them only after it
// has begun to serve, and until then treat their clients as anonymous.
func (c *Cluster) LoadClientCAs(ctx context.Context, serving *genericapiserver.SecureServingInfo, options *genericoptions.DelegatingAuthenticationOptions) (stop func()) {
	running, stop := context.WithCancel(context.WithoutCancel(ctx))
	cas := serving.ClientCA
	controller, dynamic := cas.(dynamiccertificates.ControllerRunner)
	if !dynamic || options.SkipInClusterLookup {
		return stop
	}
	go controller.Run(running, 1)
	serving.ClientCA = startedCAs{cas, controller}

	ctx, cancel := context.WithTimeout(ctx, clientCATimeout)
	defer cancel()
	published, err := c.Client.CoreV1().ConfigMaps(metav1.NamespaceSystem).Get(ctx, "extension-apiserver-authentication", metav1.GetOptions{})
	if err == nil {
		// A flag takes the place of the ConfigMap's key of the same name.
		loaded := func(flag, key string) bool {
			return flag != "" || bytes.Contains(cas.CurrentCABundleContent(), bytes.TrimSpace([]byte(published.Data[key])))
		}
		err = wait.PollUntilContextCancel(ctx, 10*time.Millisecond, true, func(context.Context) (bool, error) {
			return loaded(options.ClientCert.ClientCA, "client-ca-file") && loaded(options.RequestHeader.ClientCAFile, "requestheader-client-ca-file"), nil
		})
	}
	if err != nil {
		klog.FromContext(ctx).Error(err, "Starting without waiting for the host cluster's client CAs; certificates from them are refused until they load")
	}
	return stop
}
