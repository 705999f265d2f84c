package server

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/rest"
	cliflag "k8s.io/component-base/cli/flag"

	"github.com/peer-apiserver/peer-apiserver/internal/cidr"
)

// Validate returns all that is wrong with the flags, so that one run shows it.
func (o *Options) Validate(flags cliflag.NamedFlagSets) error {
	errs := o.validateMode(flags.FlagSet(hostSection))
	fail := func(format string, args ...any) { errs = append(errs, fmt.Errorf(format, args...)) }

	if o.DataDir == "" {
		fail("--data-dir must not be empty")
	}
	if o.ResyncPeriod < time.Second {
		fail("--resync-period is %v, and must be at least 1s", o.ResyncPeriod)
	}
	if o.CertificateLifetime < 5*time.Second {
		fail("--certificate-lifetime is %v, and must be at least 5s", o.CertificateLifetime)
	}
	if o.PeerAdvertisePort < 0 || o.PeerAdvertisePort > 65535 {
		fail("--peer-advertise-port is %d, and must be from 1 to 65535", o.PeerAdvertisePort)
	}
	if o.PeerAdvertiseIP.IsUnspecified() {
		fail("--peer-advertise-ip is %v, and must be an address that other replicas can dial", o.PeerAdvertiseIP)
	}
	for _, san := range o.TLSSANs {
		if err := ValidateHost(san); err != nil {
			fail("--tls-san: %w", err)
		}
	}
	if namespace, name, _ := strings.Cut(o.CASecret, "/"); o.CASecret != "" && (namespace == "" || name == "") {
		fail("--ca-secret is %q, and must be NAMESPACE/NAME", o.CASecret)
	}
	serving := o.API.SecureServing.ServerCert
	if o.InjectCABundle && serving.CertKey.CertFile != "" {
		fail("--inject-ca-bundle publishes the server's own CA, which did not sign --tls-cert-file")
	}
	if serving.CertDirectory != "" {
		fail("--cert-dir is not used: certificates are kept under --data-dir, or given with --tls-cert-file")
	}
	_, cidrErr := parsePrefixes(o.AllowedPeerCIDRs)
	_, providerErr := o.providerConfiguration()
	errs = append(errs, cidrErr, providerErr,
		together(fileFlag{"tls-cert-file", serving.CertKey.CertFile}, fileFlag{"tls-private-key-file", serving.CertKey.KeyFile}),
		together(fileFlag{"probe-client-cert-file", o.ProbeCertFile}, fileFlag{"probe-client-key-file", o.ProbeKeyFile}),
		o.PeerProxy.validate(),
		o.validateRuntimeConfig(),
	)

	errs = append(errs, o.DiscoverEtcd.Validate()...)

	api := *o.API
	if o.embeddedEtcd() {
		// The library insists on an address, which the embedded etcd has only once it runs.
		etcd := *api.Etcd
		etcd.StorageConfig.Transport.ServerList = []string{"embedded"}
		api.Etcd = &etcd
	}
	errs = append(errs, api.Validate()...)
	return errors.Join(append(errs, o.Generic.Validate()...)...)
}

func (o *Options) embeddedEtcd() bool { return len(o.API.Etcd.StorageConfig.Transport.ServerList) == 0 }

func (o *Options) validateMode(hostFlags *pflag.FlagSet) (errs []error) {
	if !o.Standalone {
		if _, err := rest.InClusterConfig(); o.API.CoreAPI.CoreAPIKubeconfigPath == "" && errors.Is(err, rest.ErrNotInCluster) {
			errs = append(errs, errors.New("no host cluster: give --kubeconfig, run in a pod, or use --standalone"))
		}
		return errs
	}
	needsHost := func(name string) {
		errs = append(errs, fmt.Errorf("--%s needs a host cluster, and cannot be used with --standalone", name))
	}
	hostFlags.VisitAll(func(flag *pflag.Flag) {
		if flag.Changed && flag.Value.String() != "false" {
			needsHost(flag.Name)
		}
	})
	if o.CASecret != "" {
		needsHost("ca-secret")
	}
	if o.LoadBalancerClass != "" {
		needsHost("load-balancer-class")
	}
	if o.HandleUnclassedServices {
		needsHost("handle-unclassed-services")
	}
	if o.InjectCABundle {
		needsHost("inject-ca-bundle")
	}
	return errs
}

type fileFlag struct{ name, value string }

// together reports flags that are of use only as a set, if just some were given.
func together(flags ...fileFlag) error {
	var given, missing []string
	for _, flag := range flags {
		if flag.value == "" {
			missing = append(missing, "--"+flag.name)
		} else {
			given = append(given, "--"+flag.name)
		}
	}
	if len(given) == 0 || len(missing) == 0 {
		return nil
	}
	return fmt.Errorf("%s must be given with %s", strings.Join(missing, " and "), strings.Join(given, " and "))
}

// ValidateHost checks a name for a certificate.
func ValidateHost(host string) error {
	if net.ParseIP(host) == nil && len(validation.IsDNS1123Subdomain(strings.ToLower(strings.TrimPrefix(host, "*.")))) > 0 {
		return fmt.Errorf("%q is neither an IP address nor a DNS name", host)
	}
	return nil
}

func parsePrefixes(cidrs []string) ([]netip.Prefix, error) {
	var prefixes []netip.Prefix
	var errs []error
	for _, text := range cidrs {
		prefix, err := cidr.Parse(strings.TrimSpace(text))
		if err != nil {
			errs = append(errs, fmt.Errorf("--allowed-peer-cidrs: %q is not a network such as 192.0.2.0/24", text))
			continue
		}
		prefixes = append(prefixes, prefix)
	}
	return prefixes, errors.Join(errs...)
}
