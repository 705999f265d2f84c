package kubeapiserver

import "github.com/spf13/pflag"

// Options are the flags of kube-apiserver discovery.
type Options struct {
	// Enabled turns the discovery on. Its value when AddFlags is called is the flag's default.
	Enabled bool
}

// NewOptions returns the defaults.
func NewOptions() *Options {
	return &Options{Enabled: true}
}

// AddFlags adds the options to fs.
func (o *Options) AddFlags(fs *pflag.FlagSet) {
	fs.BoolVar(&o.Enabled, "discover-kube-apiservers", o.Enabled,
		"Keep a PeerEndpoint in kube-system for each kube-apiserver of the host cluster. Has no effect without a host cluster.")
}
