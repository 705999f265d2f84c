package cloud

import (
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/client-go/rest"
	cloudprovider "k8s.io/cloud-provider"
)

const defaultConcurrency = 32

// Config is a cloud's entry in the provider configuration.
type Config struct {
	// Name is the name under which the cloud is registered, such as aws.
	Name string `json:"name"`

	// ConfigFile is the cloud's own configuration, the file that a cloud controller manager
	// takes as --cloud-config.
	ConfigFile string `json:"configFile,omitempty"`

	// Concurrency is the most calls in flight at once. Zero means 32.
	Concurrency int `json:"concurrency,omitempty"`

	// CallsPerSecond limits the rate of calls. Zero means no limit.
	CallsPerSecond float64 `json:"callsPerSecond,omitempty"`

	// Burst is how many calls may be made at once after a quiet time. Zero means 1.
	Burst int `json:"burst,omitempty"`

	// RequireProviderID skips backends that have no provider ID, for a cloud that
	// targets instances and not addresses. It is implied for aws.
	RequireProviderID bool `json:"requireProviderID,omitempty"`
}

// Validate reports what is wrong with the configuration.
func (c Config) Validate(path *field.Path) field.ErrorList {
	var errs field.ErrorList
	switch {
	case c.Name == "":
		errs = append(errs, field.Required(path.Child("name"), "the name of a cloud provider, such as aws"))
	case !cloudprovider.IsCloudProvider(c.Name):
		errs = append(errs, field.Invalid(path.Child("name"), c.Name,
			"no such cloud provider is linked into this binary; see docs/cloud.md"))
	}
	if c.Concurrency < 0 {
		errs = append(errs, field.Invalid(path.Child("concurrency"), c.Concurrency, "must not be negative"))
	}
	if c.CallsPerSecond < 0 {
		errs = append(errs, field.Invalid(path.Child("callsPerSecond"), c.CallsPerSecond, "must not be negative"))
	}
	switch {
	case c.Burst < 0:
		errs = append(errs, field.Invalid(path.Child("burst"), c.Burst, "must not be negative"))
	case c.Burst > 0 && c.CallsPerSecond == 0:
		errs = append(errs, field.Invalid(path.Child("burst"), c.Burst, "has no effect without callsPerSecond"))
	}
	return errs
}

// Cluster is the cluster that a cloud serves.
type Cluster struct {
	// Name is the clusterName argument of every call to the cloud.
	Name string

	// HostCluster is the client configuration for the host cluster. It is nil for a standalone
	// server.
	HostCluster *rest.Config
}
