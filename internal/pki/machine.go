package pki

import (
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"time"

	"k8s.io/apimachinery/pkg/labels"
)

// machineScheme differs from peerScheme so that a replica of the first release refuses these
// certificates. It would ignore their limits, and their revocation.
const machineScheme = "peer-apiserver-machine"

// ErrNotMachine is for a certificate that was not got by joining.
var ErrNotMachine = errors.New("the certificate is not that of a joined machine")

// Machine is what the certificate of a joined machine says. It is enough to make its Credential
// again. The CA that signed it gives the role.
type Machine struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	// Provider is the LBProvider of a balancer host, and empty for a peer.
	Provider string `json:"provider,omitempty"`

	Labels labels.Set `json:"labels,omitempty"`
	// CIDRs, if there are any, must contain every address that it registers.
	CIDRs     []netip.Prefix `json:"cidrs,omitempty"`
	MaxWeight int32          `json:"maxWeight"`

	Invitation string `json:"invitation"`
	// InviteTime stays the same through renewals, so a renewal that races with a Revocation does not escape it.
	InviteTime time.Time `json:"inviteTime"`
	JoinTime   time.Time `json:"joinTime"`
}

// Subject returns the subject of the machine's certificate.
func (m Machine) Subject() Subject {
	encoded, _ := json.Marshal(m) // These types cannot fail.
	subject := Subject{
		Name: m.Namespace + "/" + m.Name, Client: true,
		uri: &url.URL{Scheme: machineScheme, Host: "v1", RawQuery: url.Values{"machine": {string(encoded)}}.Encode()},
	}
	if m.Provider != "" {
		subject.Hosts = []string{BalancerServerName(m.Provider, m.Name)}
	}
	return subject
}

// MachineOf reads a Machine from a certificate. It does not verify the certificate.
func MachineOf(cert *x509.Certificate) (m Machine, err error) {
	if len(cert.URIs) != 1 || cert.URIs[0].Scheme != machineScheme {
		return m, ErrNotMachine
	}
	if err := json.Unmarshal([]byte(cert.URIs[0].Query().Get("machine")), &m); err != nil {
		return m, fmt.Errorf("the certificate's URI: %w", err)
	}
	if m.Namespace == "" || m.Name == "" {
		return m, errors.New("the certificate lacks the machine's namespace or name")
	}
	return m, nil
}

// BalancerServerName is the only name for which a joined balancer host's certificate is good. So the
// host can change its address, and can pass for no other host.
func BalancerServerName(provider, host string) string {
	return host + "." + provider + ".balancers.peer-apiserver.io"
}

// KeyHash identifies a public key, given as the RawSubjectPublicKeyInfo of a certificate or a request.
func KeyHash(publicKeyInfo []byte) string {
	sum := sha256.Sum256(publicKeyInfo)
	return hex.EncodeToString(sum[:])
}

// IssueTime is when one of our CAs signed a certificate, rounded down to a second.
func IssueTime(cert *x509.Certificate) time.Time { return cert.NotBefore.Add(backdate) }
