package instance

import (
	"context"
	"errors"
	"fmt"

	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// Cloud looks up the instances of one cloud account.
type Cloud interface {
	// RecognizesProviderID reports whether the ID could belong to this cloud.
	RecognizesProviderID(providerID string) bool
	// InstanceGone reports whether the instance is stopped or does not exist. It returns
	// errors.ErrUnsupported if the cloud cannot look up instances.
	InstanceGone(ctx context.Context, providerID string) (bool, error)
	DescribeInstance(ctx context.Context, providerID string) (v1alpha1.InstanceStatus, error)
}

// lookUp returns the status to store, even with an error: fields that it could not look up
// keep their values from last. described means that last's zone, region and type are those of
// this instance.
//
// Several accounts or regions of one cloud may be configured, and each reports the others'
// instances as missing. So an instance is gone only if all of them say so.
func lookUp(ctx context.Context, clouds []Cloud, id string, last *v1alpha1.InstanceStatus, described bool) (status *v1alpha1.InstanceStatus, err error) {
	defer func() {
		if r := recover(); r != nil {
			status, err = last, fmt.Errorf("the cloud provider panicked: %v", r)
		}
	}()
	next := ptr.Deref(last, v1alpha1.InstanceStatus{})
	var failures error
	reportedGone := false
	for _, cloud := range clouds {
		if !cloud.RecognizesProviderID(id) {
			continue
		}
		gone, err := cloud.InstanceGone(ctx, id)
		switch {
		case errors.Is(err, errors.ErrUnsupported):
		case err != nil:
			failures = errors.Join(failures, err)
		case gone:
			reportedGone = true
		case described && last != nil && !last.Gone:
			// An instance changes its type or zone only while it is stopped.
			return last, nil
		default:
			fresh, err := cloud.DescribeInstance(ctx, id)
			if err != nil {
				next.Gone = false
				return &next, err
			}
			return &fresh, nil
		}
	}
	switch {
	case failures != nil:
		return last, failures
	case reportedGone:
		next.Gone = true
		return &next, nil
	}
	return nil, nil
}
