package convert

import (
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// TrafficSettings names the settings in a spec that only a provider which carries the traffic can honour.
func TrafficSettings(spec *provider.Spec) (names []string) {
	for _, setting := range []struct {
		name string
		set  bool
	}{
		{"sourceRanges", len(spec.SourceRanges) > 0},
		{"algorithm", spec.Algorithm != ""},
		{"proxyProtocol", ptr.Deref(spec.ProxyProtocol, false)},
		{"healthCheck", spec.HealthCheck != nil},
		{"idleTimeoutSeconds", spec.IdleTimeoutSeconds != nil},
		{"backupSelector", spec.BackupSelector != nil},
		{"maxConnectionsPerBackend", spec.MaxConnectionsPerBackend != nil},
	} {
		if setting.set {
			names = append(names, setting.name)
		}
	}
	return names
}
