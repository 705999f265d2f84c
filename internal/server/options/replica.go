package options

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"os"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/datadir"
	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/internal/ownaddress"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// completeReplica checks the flags of a replica with an embedded etcd, reads its token, and chooses its address.
func (c *Config) completeReplica() error {
	var errs []error
	if problems := validation.IsDNS1123Label(c.Name); c.Name != "" && len(problems) > 0 {
		errs = append(errs, fmt.Errorf("--name %q: %s", c.Name, strings.Join(problems, "; ")))
	}
	if c.EtcdPeerPort < 0 || c.EtcdPeerPort > 65535 || c.EtcdPeerPort != 0 && c.EtcdPeerPort == c.API.SecureServing.BindPort {
		errs = append(errs, fmt.Errorf("--etcd-peer-port is %d, and must be from 1 to 65535 and differ from --secure-port", c.EtcdPeerPort))
	}
	if !c.Standalone || !c.EmbedsEtcd() {
		if c.Join.Given() {
			errs = append(errs, errors.New("--join and --join-file need --standalone and the embedded etcd; replicas that have --etcd-servers share that etcd instead"))
		}
		return errors.Join(errs...)
	}
	membership, err := datadir.ReadMembership(c.DataDir)
	errs = append(errs, err)
	if c.JoinToken, err = c.Join.Read(v1alpha1.CredentialRoleReplica); err != nil && membership.IsMember() {
		// A token's file may well be deleted once it has been used.
		klog.Background().Error(err, "Ignoring the token")
	} else {
		errs = append(errs, err)
	}
	if c.API.SecureServing.BindAddress == nil {
		errs = append(errs, c.bindTowardsReplicas(membership))
	}
	return errors.Join(errs...)
}

// bindTowardsReplicas makes --bind-address the address from which this machine reaches the other
// replicas, if it has any. It keeps the address that they know for as long as the machine has it.
func (c *Config) bindTowardsReplicas(membership *datadir.Membership) error {
	tracker := ownaddress.Tracker{Flag: "--bind-address", HowToMove: "give it as --bind-address"}
	var towards string
	switch {
	case membership.IsMember():
		towards = hostOf(membership.PeerURL)
		if own, err := netip.ParseAddr(towards); err == nil {
			tracker.Resume(own)
		}
		if len(membership.Others) > 0 {
			towards = hostOf(membership.Others[0].PeerURL)
		}
	case c.JoinToken != nil:
		towards = hostOf(c.JoinToken.ServerURLs[0])
	default:
		return nil
	}
	tracker.Source = func(ctx context.Context) (netip.Addr, netip.Addr, error) { return ownaddress.Route(ctx, towards) }
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second) // A name in the token is looked up.
	defer cancel()
	address, err := tracker.Refresh(ctx)
	if err != nil {
		return fmt.Errorf("cannot choose a --bind-address that reaches the other replicas: %w", err)
	}
	c.API.SecureServing.BindAddress = address.AsSlice()
	return nil
}

func hostOf(text string) string {
	parsed, err := url.Parse(text)
	if err != nil {
		return text
	}
	return parsed.Hostname()
}

// StorageSettings are what a replica that joins must have in common with the others.
func (c *Config) StorageSettings() (join.StorageSettings, error) {
	settings, file := join.StorageSettings{EtcdPrefix: c.API.Etcd.StorageConfig.Prefix}, c.API.Etcd.EncryptionProviderConfigFilepath
	if file == "" {
		return settings, nil
	}
	content, err := os.ReadFile(file)
	settings.EncryptionHash = fmt.Sprintf("%x", sha256.Sum256(content))
	return settings, flagError("--encryption-provider-config", err)
}
