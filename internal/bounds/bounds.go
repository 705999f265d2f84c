// Package bounds holds the limits of the API that a writer must cut its values to.
// Validation enforces the same constants, so that what was cut can be stored.
package bounds

// The most items in a list.
const (
	Ingress = 64 // a binding's status.ingress
	Skipped = 16 // a binding's status.skipped
)

// The most characters in a string.
const (
	LoadBalancerID = 512  // a binding's status.loadBalancerID
	Message        = 1024 // the message of a probe's verdict or of a skipped backend
	Reason         = 128  // the reason of a skipped backend
	Version        = 128  // a peer's spec.version
)
