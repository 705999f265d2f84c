package haproxy

import (
	"net/netip"

	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
)

// Config is the haproxy entry of a provider configuration.
type Config struct {
	// BindAddress is where balancers listen unless they name addresses. Empty means 127.0.0.1.
	BindAddress string `json:"bindAddress,omitempty"`

	// StateDir contains the state, HAProxy's configuration and its sockets. It is
	// created if absent, and belongs to one provider at a time.
	StateDir string `json:"stateDir"`

	// Binary is HAProxy 2.6 or later. Empty means the one on PATH, or else in /usr/sbin.
	Binary string `json:"binary,omitempty"`

	// AllowedAddresses are the addresses besides BindAddress that a balancer may ask for.
	AllowedAddresses []netip.Prefix `json:"-"`

	// Files, if set, also tracks the caller's own state files, whose problems then show in each status.
	Files *statefile.Tracker `json:"-"`
}

// Validate returns every mistake in the configuration.
func (c Config) Validate(path *field.Path) field.ErrorList {
	errs := hostlb.ValidateBindAddress(c.BindAddress, path.Child("bindAddress"))
	if c.StateDir == "" {
		errs = append(errs, field.Required(path.Child("stateDir"), "a directory for HAProxy's configuration and sockets"))
	}
	return errs
}
