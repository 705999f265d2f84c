// Package backends compares backends, for the code that skips work when they have not changed.
package backends

import (
	"slices"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// Equal compares every field, many times faster than reflect.DeepEqual.
func Equal(a, b *provider.Backend) bool {
	return a.Name == b.Name && a.State == b.State && a.Weight == b.Weight && a.Node == b.Node && a.Standby == b.Standby &&
		a.Hostname == b.Hostname && a.Zone == b.Zone && a.NodeName == b.NodeName && a.ProviderID == b.ProviderID &&
		equalSlices(a.Addresses, b.Addresses) && equalSlices(a.Ports, b.Ports)
}

// equalSlices does not read slices that are shared, as those of successive plans are.
func equalSlices[T comparable](a, b []T) bool {
	return len(a) == len(b) && (len(a) == 0 || &a[0] == &b[0] || slices.Equal(a, b))
}
