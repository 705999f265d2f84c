package auth

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apiserver/pkg/admission"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/internal/server/revocation"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// peerAdmission is an admission plugin that limits a machine's writes to what its certificate allows.
// It judges only what a write changes, so an operator's edit never locks the machine out.
type peerAdmission struct{ revocations *revocation.List }

var _ admission.MutationInterface = peerAdmission{}

func (peerAdmission) Handles(admission.Operation) bool { return true }

// Admit also gives a new PeerEndpoint the labels in the certificate, and records which certificate wrote it.
func (p peerAdmission) Admit(_ context.Context, a admission.Attributes, _ admission.ObjectInterfaces) error {
	object, ok := a.GetObject().(*peering.PeerEndpoint)
	if !ok {
		return nil
	}
	old, _ := a.GetOldObject().(*peering.PeerEndpoint)
	// An apply or update that creates comes with an empty old object.
	creates := old == nil || old.UID == ""
	if creates {
		old = &peering.PeerEndpoint{}
	}
	peer, isPeer := a.GetUserInfo().(*peerUser)
	switch {
	case !isPeer:
		revocation.KeepWriter(object, old)
		return nil
	case creates:
		object.Labels = labels.Merge(peer.Labels, object.Labels)
	case p.revocations.AwaitsRemoval(old):
		// Taking it over would keep whatever the revoked key put there.
		return apierrors.NewTooManyRequests(fmt.Sprintf("PeerEndpoint %q is that of a revoked machine, and has yet to be deleted", old.Name), 1)
	}
	if err := peer.checkWrite(old, object); err != nil {
		return admission.NewForbidden(a, err)
	}
	revocation.MarkWriter(object, peer.holder)
	return nil
}

// checkWrite takes an empty old for a new object.
func (p *peerUser) checkWrite(old, object *peering.PeerEndpoint) error {
	switch {
	case object.Name != p.Peer.Name:
		return fmt.Errorf("the certificate is for the peer %q", p.Peer.Name)
	case labels.Set(old.Labels).Has(v1alpha1.LabelRole) && !p.isHost():
		return fmt.Errorf("a peer may not change an object with the label %s", v1alpha1.LabelRole)
	case object.Spec.Drain != old.Spec.Drain:
		return errors.New("spec.drain is the operator's; a peer reports Draining through its lease")
	case !p.mayLabel(old.Labels, object.Labels):
		return fmt.Errorf("the certificate fixes the labels to %q", p.Labels.String())
	case len(p.Addresses) > 0 && !mayUseAddresses(old, object, func(address netip.Addr) bool { return slices.Contains(p.Addresses, address) }):
		return fmt.Errorf("the certificate fixes the addresses to %v", p.Addresses)
	case !slices.Equal(old.Finalizers, object.Finalizers), !equality.Semantic.DeepEqual(old.OwnerReferences, object.OwnerReferences):
		return errors.New("a peer may not change its finalizers or owners")
	case p.joined != nil:
		return p.checkLimits(old, object)
	}
	return nil
}

// checkLimits holds a joined machine to its invitation, also in the fields that could get round that.
func (p *peerUser) checkLimits(old, object *peering.PeerEndpoint) error {
	limits, was, spec, creates := p.joined, &old.Spec, &object.Spec, old.UID == ""
	inCIDRs := func(address netip.Addr) bool {
		return slices.ContainsFunc(limits.CIDRs, func(network netip.Prefix) bool { return network.Contains(address) })
	}
	weight := ptr.Deref(spec.Weight, 1)
	ownHostname, _, _ := strings.Cut(p.Peer.Name, ".")
	// A cloud sends traffic to the instance that these name, whatever the addresses are.
	setsInstance := sets(was.ProviderID, spec.ProviderID) || sets(was.NodeName, spec.NodeName)
	switch {
	case weight > limits.MaxWeight && (creates || weight != ptr.Deref(was.Weight, 1)):
		return fmt.Errorf("the invitation limits spec.weight to %d", limits.MaxWeight)
	case len(limits.CIDRs) > 0 && !mayUseAddresses(old, object, inCIDRs):
		return fmt.Errorf("the invitation limits spec.addresses to %v", limits.CIDRs)
	case len(limits.CIDRs) > 0 && setsInstance:
		return errors.New("the invitation limits the addresses, so only an operator may set spec.providerID or spec.nodeName")
	case sets(was.Hostname, spec.Hostname) && spec.Hostname != ownHostname:
		return fmt.Errorf("a joined machine may set spec.hostname only to its own name, %q", ownHostname)
	case spec.Lease == nil && (creates || was.Lease != nil):
		return errors.New("a joined machine must have spec.lease, or it would stay Ready once it is gone")
	case p.isHost() && (setsInstance || spec.Probe != nil && !equality.Semantic.DeepEqual(was.Probe, spec.Probe)):
		// A host's address is exempt from --allowed-peer-cidrs, so a probe could be aimed anywhere.
		return errors.New("a balancer host may not set spec.probe, spec.providerID or spec.nodeName")
	}
	return nil
}

// sets tells whether a write gives a field a new value that is not empty.
func sets(old, changed string) bool { return changed != "" && changed != old }

// mayLabel allows a peer to set labels to the values in its certificate, and no
// other change. So it cannot remove or alter a label that an operator added.
func (p *peerUser) mayLabel(old, changed map[string]string) bool {
	allowed := maps.Clone(old)
	for key, value := range p.Labels {
		if got, ok := changed[key]; ok && got == value {
			allowed = labels.Merge(allowed, labels.Set{key: value})
		}
	}
	return maps.Equal(allowed, changed)
}

// mayUseAddresses allows a write that leaves the addresses as they are, or has only allowed ones.
func mayUseAddresses(old, object *peering.PeerEndpoint, allowed func(netip.Addr) bool) bool {
	return slices.Equal(old.Spec.Addresses, object.Spec.Addresses) || !slices.ContainsFunc(object.Spec.Addresses, func(text string) bool {
		address, err := netip.ParseAddr(text)
		return err != nil || !allowed(address.Unmap())
	})
}
