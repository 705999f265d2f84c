package server

import (
	"bytes"
	"context"
	"encoding/json"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// caBundlePeriod is how soon a new or replaced APIService gets its caBundle.
const caBundlePeriod = 5 * time.Second

// apiService is the part of an APIService that the server keeps.
type apiService struct {
	Spec struct {
		CABundle []byte `json:"caBundle"`
	} `json:"spec"`
}

// keepCABundle runs on every replica: the host cannot reach any of them until one succeeds.
func (s *Server) keepCABundle(ctx context.Context) {
	var lastFailure string
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		ctx, cancel := context.WithTimeout(ctx, startupTimeout)
		defer cancel()
		switch err := s.injectCABundle(ctx); {
		case err == nil:
			lastFailure = ""
		case err.Error() != lastFailure:
			lastFailure = err.Error()
			klog.FromContext(ctx).Error(err, "Cannot set the caBundle of the APIService")
		}
	}, caBundlePeriod)
}

func (s *Server) injectCABundle(ctx context.Context) error {
	path := "/apis/apiregistration.k8s.io/v1/apiservices/" + v1alpha1.SchemeGroupVersion.Version + "." + v1alpha1.GroupName
	client := s.host.client.Discovery().RESTClient()
	data, err := client.Get().AbsPath(path).SetHeader("Accept", "application/json").DoRaw(ctx)
	if err != nil {
		return err
	}
	var service apiService
	if err := json.Unmarshal(data, &service); err != nil {
		return err
	}
	if bytes.Equal(service.Spec.CABundle, s.servingCA) {
		return nil
	}
	service.Spec.CABundle = s.servingCA
	patch, err := json.Marshal(service)
	if err != nil {
		return err
	}
	return client.Patch(types.MergePatchType).AbsPath(path).Body(patch).Do(ctx).Error()
}
