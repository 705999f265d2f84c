package options

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apiserver/pkg/server/resourceconfig"
	serverstorage "k8s.io/apiserver/pkg/server/storage"

	"github.com/peer-apiserver/peer-apiserver/internal/cidr"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/server/scheme"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// validate checks the flags from which Complete parses or loads nothing.
func (o *Options) validate() []error {
	errs := append(o.validateStandalone(), o.validateJoinURLs()...)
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
	if o.MachineCertificateLifetime < 2*time.Second {
		fail("--machine-certificate-lifetime is %v, and must be at least 2s", o.MachineCertificateLifetime)
	}
	if o.PeerAdvertisePort < 0 || o.PeerAdvertisePort > 65535 {
		fail("--peer-advertise-port is %d, and must be from 1 to 65535", o.PeerAdvertisePort)
	}
	if o.PeerAdvertiseIP.IsUnspecified() {
		fail("--peer-advertise-ip is %v, and must be an address that other replicas can dial", o.PeerAdvertiseIP)
	}
	for _, san := range o.TLSSANs {
		errs = append(errs, flagError("--tls-san", ValidateHost(san)))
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

	api := *o.API
	if o.EmbedsEtcd() {
		// k8s.io/apiserver requires an etcd address, which the embedded etcd has only once it runs.
		api.Etcd = new(*api.Etcd)
		api.Etcd.StorageConfig.Transport.ServerList = []string{"embedded"}
	}
	return slices.Concat(errs, api.Validate(), o.Generic.Validate())
}

// EmbedsEtcd tells whether the server runs its own etcd.
func (o *Options) EmbedsEtcd() bool { return len(o.API.Etcd.StorageConfig.Transport.ServerList) == 0 }

// validateStandalone refuses the flags that need a host cluster, if there is none.
func (o *Options) validateStandalone() (errs []error) {
	refuse := func(name string, given bool) {
		if given && o.Standalone {
			errs = append(errs, fmt.Errorf("--%s needs a host cluster, and cannot be used with --standalone", name))
		}
	}
	for _, flag := range o.hostFlags {
		refuse(flag.Name, flag.Changed && flag.Value.String() != "false")
	}
	refuse("ca-secret", o.CASecret != "")
	refuse("load-balancer-class", o.LoadBalancerClass != "")
	refuse("handle-unclassed-services", o.HandleUnclassedServices)
	refuse("inject-ca-bundle", o.InjectCABundle)
	return errs
}

type fileFlag struct{ name, path string }

// loadKeyPair follows the certificate and key that two flags name, and returns nil if neither
// is set. The two, and any companions, must be given all together or not at all.
func loadKeyPair(cert, key fileFlag, companions ...fileFlag) (func() *tls.Certificate, error) {
	var given, missing []string
	for _, flag := range append(companions, cert, key) {
		if flag.path == "" {
			missing = append(missing, "--"+flag.name)
		} else {
			given = append(given, "--"+flag.name)
		}
	}
	if len(given) > 0 && len(missing) > 0 {
		return nil, fmt.Errorf("%s must be given with %s", strings.Join(missing, " and "), strings.Join(given, " and "))
	}
	pair, err := pki.FollowKeyPair(cert.path, key.path)
	return pair, flagError("--"+cert.name+" and --"+key.name, err)
}

// flagError names the flag that caused err, which may be nil.
func flagError(flag string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", flag, err)
}

// ValidateHost checks that a certificate can have host as a subject alternative name.
func ValidateHost(host string) error {
	if net.ParseIP(host) == nil && len(validation.IsDNS1123Subdomain(strings.ToLower(strings.TrimPrefix(host, "*.")))) > 0 {
		return fmt.Errorf("%q is neither an IP address nor a DNS name", host)
	}
	return nil
}

// allowedPeers returns the allow list of peer addresses. Nil allows all but loopback.
func (o *Options) allowedPeers() ([]netip.Prefix, error) {
	if len(o.AllowedPeerCIDRs) == 0 && o.Standalone && o.bindAddress().IsLoopback() {
		return cidr.Any(), nil
	}
	var prefixes []netip.Prefix
	var errs []error
	for _, text := range o.AllowedPeerCIDRs {
		prefix, err := cidr.Parse(strings.TrimSpace(text))
		if err != nil {
			errs = append(errs, fmt.Errorf("--allowed-peer-cidrs: %q is not a network such as 192.0.2.0/24", text))
			continue
		}
		prefixes = append(prefixes, prefix)
	}
	return prefixes, errors.Join(errs...)
}

// enabledResources returns what --runtime-config leaves enabled.
func (o *Options) enabledResources() ([]string, error) {
	if errs := o.Enabled.Validate(scheme.Scheme); len(errs) > 0 {
		return nil, flagError("--runtime-config", errors.Join(errs...))
	}
	defaults := serverstorage.NewResourceConfig()
	defaults.EnableVersions(v1alpha1.SchemeGroupVersion)
	merged, err := resourceconfig.MergeAPIResourceConfigs(defaults, o.Enabled.RuntimeConfig, scheme.Scheme)
	if err != nil {
		return nil, fmt.Errorf("--runtime-config: %w", err)
	}
	known := []string{PeerEndpoints, LBBindings}
	for resource := range merged.ExplicitResourceConfigs {
		if !slices.Contains(known, resource.Resource) {
			return nil, fmt.Errorf("--runtime-config names the resource %q; it can name only %v", resource.Resource, known)
		}
	}
	enabled := slices.DeleteFunc(known, func(name string) bool {
		return !merged.ResourceEnabled(v1alpha1.SchemeGroupVersion.WithResource(name))
	})
	if !slices.Contains(enabled, PeerEndpoints) {
		return nil, errors.New("--runtime-config cannot turn peerendpoints off: replicas find each other through them")
	}
	if slices.Contains(enabled, LBBindings) {
		enabled = append(enabled, LBProviders)
	}
	// These cannot be turned off: a replica without them would go on accepting revoked certificates.
	return append(enabled, Invitations, Credentials, Revocations, ServerReplicas), nil
}
