package etcd

import (
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/pflag"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
)

// Options are the flags of etcd discovery.
type Options struct {
	// Servers are the client URLs of some members.
	Servers []string

	CAFile, CertFile, KeyFile string
}

// NewOptions returns the defaults, with which discovery is off.
func NewOptions() *Options {
	return &Options{}
}

// Enabled reports whether there is a cluster to discover.
func (o *Options) Enabled() bool {
	return len(o.Servers) > 0
}

// AddFlags adds the options to fs.
func (o *Options) AddFlags(fs *pflag.FlagSet) {
	fs.StringSliceVar(&o.Servers, "discover-etcd-servers", o.Servers,
		"Client URLs of some members of an etcd cluster, separated by commas. Each of its members gets a PeerEndpoint in kube-system.")
	fs.StringVar(&o.CAFile, "discover-etcd-cafile", o.CAFile, "CA bundle that verifies the discovered etcd members. Unset uses the system's.")
	fs.StringVar(&o.CertFile, "discover-etcd-certfile", o.CertFile, "Client certificate to present to the discovered etcd members.")
	fs.StringVar(&o.KeyFile, "discover-etcd-keyfile", o.KeyFile, "Key of --discover-etcd-certfile.")
}

// Validate returns all that is wrong with the options, unreadable files included.
func (o *Options) Validate() []error {
	var errs []error
	var seeds []target
	for _, server := range o.Servers {
		seed, err := parseSeed(server, o.hasTLSFiles())
		if err != nil {
			errs = append(errs, fmt.Errorf("--discover-etcd-servers: %w", err))
		}
		seeds = append(seeds, seed)
	}
	if o.hasTLSFiles() && len(errs) == 0 && !slices.ContainsFunc(seeds, func(seed target) bool { return seed.secure }) {
		errs = append(errs, errors.New("--discover-etcd-cafile, -certfile and -keyfile need an https:// URL in --discover-etcd-servers"))
	}
	if (o.CertFile == "") != (o.KeyFile == "") {
		errs = append(errs, errors.New("--discover-etcd-certfile and --discover-etcd-keyfile must be set together"))
	} else if _, err := o.newDialer(); err != nil {
		errs = append(errs, err)
	}
	return errs
}

func (o *Options) hasTLSFiles() bool {
	return o.CAFile != "" || o.CertFile != "" || o.KeyFile != ""
}

func (o *Options) newDialer() (d dialer, err error) {
	if d.rootCAs, err = pki.FollowCAs(o.CAFile); err != nil {
		return d, fmt.Errorf("--discover-etcd-cafile: %w", err)
	}
	if d.clientCertificate, err = pki.FollowKeyPair(o.CertFile, o.KeyFile); err != nil {
		return d, fmt.Errorf("--discover-etcd-certfile and --discover-etcd-keyfile: %w", err)
	}
	return d, nil
}
