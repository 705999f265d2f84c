//go:build e2e && benchmark

package benchmark_test

import (
	"strconv"
	"testing"
	"time"

	autoscalingv1 "k8s.io/api/autoscaling/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func ourRerouting(t *testing.T) figures {
	serving := framework.StartServer(t, framework.ServerOptions{Etcd: framework.StartEtcd(t)})
	other := framework.StartServer(t, framework.ServerOptions{
		Join: serving, Flags: []string{"--runtime-config=" + v1alpha1.SchemeGroupVersion.String() + "/lbbindings=false"},
	})
	listen(t, serving)
	processes{serving.Process, other.Process}.awaitIdle(t)
	defer profile(t, other.Direct.Config, "reroute", 2)()
	return addedLatency(t, serving.Config, other.Config, "/apis/"+v1alpha1.SchemeGroupVersion.String()+"/namespaces/"+namespace+"/lbbindings/lb")
}

func kubeRerouting(t *testing.T) figures {
	start := func(join *framework.KubeAPIServer, caFile, runtimeConfig string) *framework.KubeAPIServer {
		port := framework.FreePort()
		return framework.StartKubeAPIServer(t, framework.KubeOptions{Join: join, Port: port, Flags: []string{
			"--feature-gates=UnknownVersionInteroperabilityProxy=true",
			"--peer-ca-file=" + caFile, "--peer-advertise-ip=" + framework.Loopback, "--peer-advertise-port=" + strconv.Itoa(port),
			"--runtime-config=" + runtimeConfig,
		}})
	}
	// The first server never dials the second, so it can be given any CA.
	serving := start(nil, framework.NewCA(t, "unused").File, "autoscaling/v1=true")
	other := start(serving, serving.CA.File, "autoscaling/v1=false")
	_, err := serving.Kube.AutoscalingV1().HorizontalPodAutoscalers(namespace).Create(t.Context(), &autoscalingv1.HorizontalPodAutoscaler{
		ObjectMeta: metav1.ObjectMeta{Name: "web"},
		Spec: autoscalingv1.HorizontalPodAutoscalerSpec{
			ScaleTargetRef: autoscalingv1.CrossVersionObjectReference{APIVersion: "apps/v1", Kind: "Deployment", Name: "web"}, MaxReplicas: 2,
		},
	}, metav1.CreateOptions{})
	framework.Must(t, err)
	processes{serving.Process, other.Process}.awaitIdle(t)
	return addedLatency(t, serving.Config, other.Config, "/apis/autoscaling/v1/namespaces/"+namespace+"/horizontalpodautoscalers/web")
}

// addedLatency gets one object alternately from the server that serves it and from one that must proxy the
// request, and returns the difference of the medians.
func addedLatency(t *testing.T, serving, other *rest.Config, path string) figures {
	const warm, timed = 200, 1000
	routes := [2]rest.Interface{kubeClient(serving).CoreV1().RESTClient(), kubeClient(other).CoreV1().RESTClient()}
	get := func(route rest.Interface) error {
		return route.Get().AbsPath(path).MaxRetries(0).Do(t.Context()).Error()
	}
	framework.Eventually(t, "the request to be passed on", func() error { return get(routes[1]) })
	var times [2][]float64
	for range warm + timed {
		for i, route := range routes {
			began := time.Now()
			framework.Must(t, get(route))
			times[i] = append(times[i], milliseconds(time.Since(began)))
		}
	}
	direct := quantile(times[0][warm:], 0.5)
	return figures{"direct-latency": direct, "reroute-latency": quantile(times[1][warm:], 0.5) - direct}
}
