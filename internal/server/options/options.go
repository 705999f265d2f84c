// Package options has the server's flags, and turns them into a Config.
package options

import (
	"net"
	"time"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/runtime"
	genericoptions "k8s.io/apiserver/pkg/server/options"
	"k8s.io/client-go/transport"
	cliflag "k8s.io/component-base/cli/flag"
	logsapi "k8s.io/component-base/logs/api/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/internal/discovery/etcd"
	"github.com/peer-apiserver/peer-apiserver/internal/discovery/kubeapiserver"
	"github.com/peer-apiserver/peer-apiserver/internal/join"
	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
	"github.com/peer-apiserver/peer-apiserver/internal/server/hostadmission"
)

const (
	defaultSecurePort = 8443
	defaultEtcdPrefix = "/peer-apiserver"

	// SystemNamespace is where replicas register, and where the manifests install them.
	SystemNamespace = "peer-system"
)

// Options are the server's flags.
type Options struct {
	Standalone       bool
	DataDir          string
	ClusterName      string
	AllowedPeerCIDRs []string
	ProbeCertFile    string
	ProbeKeyFile     string
	JoinURLs         []string

	ProviderConfig string
	CloudProvider  string
	CloudConfig    string
	ResyncPeriod   time.Duration

	LoadBalancerClass       string
	HandleUnclassedServices bool

	DiscoverKubeAPIServers *kubeapiserver.Options
	DiscoverEtcd           *etcd.Options

	Join         join.Flags
	Name         string
	EtcdPeerPort int

	PeerAdvertiseIP   net.IP
	PeerAdvertisePort int
	PeerProxy         PeerProxyFiles

	TLSSANs             []string
	CertificateLifetime time.Duration
	CASecret            string
	InjectCABundle      bool

	MachineCertificateLifetime time.Duration

	Generic *genericoptions.ServerRunOptions
	API     *genericoptions.RecommendedOptions
	Enabled *genericoptions.APIEnablementOptions
	Logs    *logsapi.LoggingConfiguration

	// These two have no flags: tests inject faults with them. ExtraProviders join
	// the configured ones, and WrapLoopback sees the control loops' requests.
	ExtraProviders map[string]*providerconfig.Provider
	WrapLoopback   transport.WrapperFunc

	// hostFlags are the flags in the "host cluster" section, none of which works with --standalone.
	hostFlags []*pflag.Flag
}

// PeerProxyFiles are the certificates with which replicas authenticate each other.
type PeerProxyFiles struct {
	CAFile, CertFile, KeyFile string
}

// New returns the defaults.
func New() *Options {
	o := &Options{
		DataDir:                datadir.Default,
		ResyncPeriod:           5 * time.Minute,
		CertificateLifetime:    90 * 24 * time.Hour,
		DiscoverKubeAPIServers: kubeapiserver.NewOptions(),
		DiscoverEtcd:           etcd.NewOptions(),
		Generic:                genericoptions.NewServerRunOptions(),
		API:                    genericoptions.NewRecommendedOptions(defaultEtcdPrefix, nil),
		Enabled:                genericoptions.NewAPIEnablementOptions(),
		Logs:                   logsapi.NewLoggingConfiguration(),
	}
	o.MachineCertificateLifetime = 24 * time.Hour
	// Without it a shutdown waits a minute for watches that never end.
	o.Generic.ShutdownWatchTerminationGracePeriod = 2 * time.Second
	o.API.SecureServing.BindAddress = nil // The default depends on --standalone.
	o.API.SecureServing.BindPort = defaultSecurePort
	o.API.SecureServing.Required = true
	o.API.SecureServing.ServerCert.CertDirectory = ""
	o.API.Etcd.DefaultStorageMediaType = runtime.ContentTypeProtobuf
	hostadmission.Register(o.API.Admission)
	return o
}

// Flags returns the flags, in the sections of the help text.
func (o *Options) Flags() cliflag.NamedFlagSets {
	var sets cliflag.NamedFlagSets

	fs := sets.FlagSet("server")
	fs.BoolVar(&o.Standalone, "standalone", o.Standalone,
		"Run with no host cluster: bind to loopback unless --bind-address is given, admit only the server's own certificates, and write admin.kubeconfig into the data directory.")
	fs.StringVar(&o.DataDir, "data-dir", o.DataDir,
		"Directory for the certificate authorities and, unless --etcd-servers is given, the embedded etcd.")

	fs = sets.FlagSet("peers")
	fs.StringSliceVar(&o.AllowedPeerCIDRs, "allowed-peer-cidrs", o.AllowedPeerCIDRs,
		"The only networks that peers' addresses may be in. Unset allows all but loopback, which a standalone server bound to loopback allows too. The replicas' own records are exempt.")
	fs.StringSliceVar(&o.JoinURLs, "join-urls", o.JoinURLs,
		"URLs at which machines reach the server itself, with nothing that ends TLS on the way. They go into tokens, and to joined machines at each renewal. Unset means the replicas' --peer-advertise-ip and port.")
	fs.StringVar(&o.ProbeCertFile, "probe-client-cert-file", o.ProbeCertFile,
		"Client certificate that the server presents in the HTTPS probes of peers. Whoever may write a peer can aim those probes, so give it no other rights.")
	fs.StringVar(&o.ProbeKeyFile, "probe-client-key-file", o.ProbeKeyFile, "Private key for --probe-client-cert-file.")

	fs = sets.FlagSet("balancers")
	fs.StringVar(&o.ProviderConfig, "provider-config", o.ProviderConfig,
		"File with a ProviderConfiguration. Unset gives the proxy provider when standalone, and the service provider otherwise.")
	fs.StringVar(&o.CloudProvider, "cloud-provider", o.CloudProvider,
		"A cloud that is linked in, such as aws. It becomes a provider of that name, and the default unless --provider-config names one.")
	fs.StringVar(&o.CloudConfig, "cloud-config", o.CloudConfig, "The cloud's own configuration file, as a cloud controller manager takes it.")
	fs.StringVar(&o.ClusterName, "cluster-name", o.ClusterName,
		"Name from which balancers' identities derive; it cannot change while bindings exist. Unset means the UID of the host cluster's kube-system namespace, or when standalone a random name kept in the data directory.")
	fs.DurationVar(&o.ResyncPeriod, "resync-period", o.ResyncPeriod, "How often every balancer is checked for drift.")
	fs.StringVar(&o.LoadBalancerClass, "load-balancer-class", o.LoadBalancerClass,
		"Give each Service of type LoadBalancer with this class a balancer over the Nodes, from the default provider, unless an LBProvider has the class.")
	fs.BoolVar(&o.HandleUnclassedServices, "handle-unclassed-services", o.HandleUnclassedServices,
		"Do the same for such Services with no class. Turn the cloud controller manager's service controller off first.")

	o.DiscoverKubeAPIServers.AddFlags(sets.FlagSet("discovery"))
	o.DiscoverEtcd.AddFlags(sets.FlagSet("discovery"))

	fs = sets.FlagSet("replicas")
	o.Join.AddFlags(fs)
	fs.StringVar(&o.Name, "name", o.Name, "This replica's name among those that share the embedded etcd. Unset means the name that it has joined with, or else the hostname.")
	fs.IntVar(&o.EtcdPeerPort, "etcd-peer-port", o.EtcdPeerPort,
		"Port on which the replicas' embedded etcds talk to each other. It opens when the first replica joins. Unset means one above --secure-port.")
	fs.IPVar(&o.PeerAdvertiseIP, "peer-advertise-ip", o.PeerAdvertiseIP,
		"Address at which other replicas reach this one. Unset means --advertise-address.")
	fs.IntVar(&o.PeerAdvertisePort, "peer-advertise-port", o.PeerAdvertisePort,
		"Port at which other replicas reach this one. Unset means --secure-port.")
	fs.StringVar(&o.PeerProxy.CAFile, "peer-ca-file", o.PeerProxy.CAFile,
		"CA that signs the certificates with which replicas know each other. Unset means the server's own replica CA.")
	fs.StringVar(&o.PeerProxy.CertFile, "proxy-client-cert-file", o.PeerProxy.CertFile,
		"Client certificate from --peer-ca-file that this replica shows to the others. Whoever has one with the same common name is a replica, and may act as any user.")
	fs.StringVar(&o.PeerProxy.KeyFile, "proxy-client-key-file", o.PeerProxy.KeyFile, "Private key for --proxy-client-cert-file.")
	o.Enabled.AddFlags(fs)

	fs = sets.FlagSet("certificates")
	fs.StringSliceVar(&o.TLSSANs, "tls-san", o.TLSSANs, "More DNS names and IPs for the serving certificate that the server issues to itself.")
	fs.DurationVar(&o.CertificateLifetime, "certificate-lifetime", o.CertificateLifetime,
		"Lifetime of the certificates that the server issues to itself. It renews them at every third of this.")
	fs.DurationVar(&o.MachineCertificateLifetime, "machine-certificate-lifetime", o.MachineCertificateLifetime,
		"Lifetime of the certificates of machines that have joined. They renew them by themselves, also for 30 days after the end.")
	fs.StringVar(&o.CASecret, "ca-secret", o.CASecret,
		"NAMESPACE/NAME of a Secret in the host cluster through which replicas share their certificate authorities.")
	fs.BoolVar(&o.InjectCABundle, "inject-ca-bundle", o.InjectCABundle, "Keep the serving CA in the caBundle of this API's APIService.")

	o.API.SecureServing.AddFlags(sets.FlagSet("serving"))
	o.Generic.AddUniversalFlags(sets.FlagSet("serving"))
	o.API.Features.AddFlags(sets.FlagSet("serving"))
	o.API.Etcd.AddFlags(sets.FlagSet("etcd"))

	fs = sets.FlagSet("host cluster")
	o.API.CoreAPI.AddFlags(fs)
	o.API.Authentication.AddFlags(fs)
	o.API.Authorization.AddFlags(fs)
	o.API.Admission.AddFlags(fs)
	fs.Lookup("kubeconfig").Usage = "Kubeconfig for the host cluster, and the default for delegated authentication and authorization. Unset means the pod's service account."
	fs.VisitAll(func(flag *pflag.Flag) { o.hostFlags = append(o.hostFlags, flag) })

	o.API.Audit.AddFlags(sets.FlagSet("auditing"))
	o.API.EgressSelector.AddFlags(sets.FlagSet("egress and tracing"))
	o.API.Traces.AddFlags(sets.FlagSet("egress and tracing"))
	logsapi.AddFlags(o.Logs, sets.FlagSet("logs"))

	fs = sets.FlagSet("serving")
	fs.Lookup("bind-address").Usage = "Address to listen on. Unset means 127.0.0.1 when standalone, or the address that reaches the other replicas if it has joined or been joined. With a host cluster it means all addresses."
	// The server issues its own certificate instead of using k8s.io/apiserver's self-signed one.
	_ = fs.MarkHidden("cert-dir")
	return sets
}
