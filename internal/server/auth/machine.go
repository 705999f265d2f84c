package auth

import (
	"crypto/x509"
	"errors"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apiserver/pkg/authentication/user"

	"github.com/peer-apiserver/peer-apiserver/internal/join"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/server/revocation"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// systemNamespace has the PeerEndpoints of replicas and balancer hosts.
const systemNamespace = "peer-system"

// peerUser is a machine that keeps its own PeerEndpoint: a peer, or a balancer host that has joined.
type peerUser struct {
	user.DefaultInfo
	pki.Peer
	holder revocation.Holder
	// joined is nil for a certificate from "issue".
	joined *pki.Machine
}

func (p *peerUser) isHost() bool { return p.joined != nil && p.joined.Provider != "" }

// machineOf reads a certificate of the peer CA or the balancer CA.
func machineOf(role pki.Role, cert *x509.Certificate) (*peerUser, error) {
	p := &peerUser{holder: revocation.HolderOf(role, cert)}
	switch m, err := pki.MachineOf(cert); {
	case errors.Is(err, pki.ErrNotMachine) && role == pki.PeerRole:
		if p.Peer, err = pki.PeerOf(cert); err != nil {
			return nil, err
		}
	case err != nil:
		return nil, err
	case (role == pki.Balancer) != (m.Provider != ""), role == pki.Balancer && m.Namespace != systemNamespace:
		return nil, fmt.Errorf("it does not describe a machine of the role %s", role)
	default:
		p.Peer, p.joined = pki.Peer{Namespace: m.Namespace, Name: m.Name, Labels: m.Labels}, &m
	}
	p.DefaultInfo = user.DefaultInfo{Name: "peer-apiserver:peer:" + p.Namespace + ":" + p.Peer.Name, Groups: []string{peerGroup, user.AllAuthenticated}}
	if p.isHost() {
		p.DefaultInfo = user.DefaultInfo{Name: "peer-apiserver:balancer:" + p.Peer.Name, Groups: []string{balancerGroup, user.AllAuthenticated}}
		p.Labels = labels.Merge(p.Labels, labels.Set{v1alpha1.LabelRole: v1alpha1.RoleBalancer, v1alpha1.LabelProvider: p.joined.Provider})
	}
	return p, nil
}

// CheckJoinedName refuses the names that replicas have. A machine chooses its own name when it
// joins, and could otherwise make a replica's record before the replica does.
func CheckJoinedName(namespace, name string) error {
	if namespace == systemNamespace && strings.HasPrefix(name, join.ReplicaPrefix) {
		return fmt.Errorf("names that start with %q are reserved for replicas in the namespace %s", join.ReplicaPrefix, namespace)
	}
	return nil
}
