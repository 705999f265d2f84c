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

// AddFlags adds the options to fs.
func (o *Options) AddFlags(fs *pflag.FlagSet) {
	fs.StringSliceVar(&o.Servers, "discover-etcd-servers", o.Servers,
		"Client URLs of some members of an etcd cluster, separated by commas. Each of its members gets a PeerEndpoint in kube-system.")
	fs.StringVar(&o.CAFile, "discover-etcd-cafile", o.CAFile, "CA bundle that verifies the discovered etcd members. Unset uses the system's.")
	fs.StringVar(&o.CertFile, "discover-etcd-certfile", o.CertFile, "Client certificate to present to the discovered etcd members.")
	fs.StringVar(&o.KeyFile, "discover-etcd-keyfile", o.KeyFile, "Key of --discover-etcd-certfile.")
}

// Cluster says how to reach the etcd cluster to discover.
type Cluster struct {
	seeds  []target
	dialer dialer
}

// Complete parses the flags and loads their files, and reports all mistakes at once.
// With discovery off, the Cluster is nil.
func (o *Options) Complete() (*Cluster, error) {
	c, hasTLSFiles := &Cluster{}, o.CAFile != "" || o.CertFile != "" || o.KeyFile != ""
	var errs []error
	for _, server := range o.Servers {
		seed, err := parseSeed(server, hasTLSFiles)
		if err != nil {
			errs = append(errs, fmt.Errorf("--discover-etcd-servers: %w", err))
		}
		c.seeds = append(c.seeds, seed)
	}
	if hasTLSFiles && len(errs) == 0 && !slices.ContainsFunc(c.seeds, func(seed target) bool { return seed.secure }) {
		errs = append(errs, errors.New("--discover-etcd-cafile, -certfile and -keyfile need an https:// URL in --discover-etcd-servers"))
	}
	var err error
	if c.dialer.rootCAs, err = pki.FollowCAs(o.CAFile); err != nil {
		errs = append(errs, fmt.Errorf("--discover-etcd-cafile: %w", err))
	}
	if (o.CertFile == "") != (o.KeyFile == "") {
		errs = append(errs, errors.New("--discover-etcd-certfile and --discover-etcd-keyfile must be set together"))
	} else if c.dialer.clientCertificate, err = pki.FollowKeyPair(o.CertFile, o.KeyFile); err != nil {
		errs = append(errs, fmt.Errorf("--discover-etcd-certfile and --discover-etcd-keyfile: %w", err))
	}
	if len(errs) > 0 || len(c.seeds) == 0 {
		return nil, errors.Join(errs...)
	}
	return c, nil
}
