package auth

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apiserver/pkg/admission"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

// peerAdmission is an admission plugin that limits a peer's writes to what its certificate allows.
type peerAdmission struct{}

var _ admission.MutationInterface = peerAdmission{}

func (peerAdmission) Handles(admission.Operation) bool { return true }

// Admit also gives a new PeerEndpoint the labels in the peer's certificate.
func (peerAdmission) Admit(_ context.Context, a admission.Attributes, _ admission.ObjectInterfaces) error {
	peer, isPeer := a.GetUserInfo().(*peerUser)
	object, ok := a.GetObject().(*peering.PeerEndpoint)
	if !ok || !isPeer {
		return nil
	}
	old, _ := a.GetOldObject().(*peering.PeerEndpoint)
	// An apply or update that creates comes with an empty old object.
	if old == nil || old.UID == "" {
		old = &peering.PeerEndpoint{}
		object.Labels = labels.Merge(peer.Labels, object.Labels)
	}
	if err := peer.checkWrite(old, object); err != nil {
		return admission.NewForbidden(a, err)
	}
	return nil
}

func (p *peerUser) checkWrite(old, object *peering.PeerEndpoint) error {
	switch {
	case object.Name != p.Peer.Name:
		return fmt.Errorf("the certificate is for the peer %q", p.Peer.Name)
	case object.Spec.Drain != old.Spec.Drain:
		return errors.New("spec.drain is the operator's; a peer reports Draining through its lease")
	case !p.mayLabel(old.Labels, object.Labels):
		return fmt.Errorf("the certificate fixes the labels to %q", p.Labels.String())
	case !p.mayUseAddresses(old.Spec.Addresses, object.Spec.Addresses):
		return fmt.Errorf("the certificate fixes the addresses to %v", p.Addresses)
	case !slices.Equal(old.Finalizers, object.Finalizers), !equality.Semantic.DeepEqual(old.OwnerReferences, object.OwnerReferences):
		return errors.New("a peer may not change its finalizers or owners")
	}
	return nil
}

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

func (p *peerUser) mayUseAddresses(old, changed []string) bool {
	if len(p.Addresses) == 0 || slices.Equal(old, changed) {
		return true
	}
	return !slices.ContainsFunc(changed, func(text string) bool {
		address, err := netip.ParseAddr(text)
		return err != nil || !slices.Contains(p.Addresses, address.Unmap())
	})
}
