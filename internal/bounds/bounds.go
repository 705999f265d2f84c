// Package bounds has the API's size limits for values that the server's own writers must truncate.
// Validation enforces the same constants, so a truncated value can always be stored.
package bounds

import "strings"

// The most items in a list.
const (
	Ingress = 64 // a binding's status.ingress
	Skipped = 16 // a binding's status.skipped

	PoolEntries   = 256  // an LBProvider's spec.addresses
	PoolAddresses = 1024 // an LBProvider's status.pool.addresses
)

// The most characters in a string.
const (
	LoadBalancerID = 512  // a binding's status.loadBalancerID
	Message        = 1024 // the message of a probe's verdict or of a skipped backend
	Reason         = 128  // the reason of a skipped backend
	Version        = 128  // a peer's spec.version
)

// Clip cuts text to at most limit bytes of valid UTF-8.
func Clip(text string, limit int) string {
	return strings.ToValidUTF8(text[:min(len(text), limit)], "")
}
