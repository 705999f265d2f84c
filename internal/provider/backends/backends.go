// Package backends compares backends, for the code that skips work when they have not changed.
package backends

import (
	"slices"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// Equal compares every field, many times faster than reflect.DeepEqual.
func Equal(a, b *provider.Backend) bool {
	return a.Name == b.Name && a.State == b.State && a.Weight == b.Weight && a.Node == b.Node &&
		a.Hostname == b.Hostname && a.Zone == b.Zone && a.NodeName == b.NodeName && a.ProviderID == b.ProviderID &&
		slices.Equal(a.Addresses, b.Addresses) && slices.Equal(a.Ports, b.Ports)
}
