// Package bootstrap is peer-balancer's --bootstrap: balancers that come from a manifest, before
// there is a server, and that bindings of the same names later adopt.
package bootstrap

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"slices"
	"strings"
	"unicode"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/convert"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const (
	maxFileBytes = 1 << 20
	// maxMistakes keeps the report on a file of the wrong sort readable.
	maxMistakes = 50
)

// Manifest is what a file asks of a host.
type Manifest struct {
	Announce  v1alpha1.AnnounceMode
	Balancers []provider.Balancer
}

// localID is the ID of a bootstrap balancer. The server derives another, from a cluster's name that
// is not known yet. This must never change: connections are cut with the ID that they were made under.
func localID(namespace, name string) string {
	sum := sha256.Sum256([]byte(namespace + "/" + name))
	return fmt.Sprintf("%s%x", protocol.BootstrapIDPrefix, sum[:16])
}

// Load reads a manifest. The error has all its mistakes, one on each line.
func Load(path string) (*Manifest, error) {
	data, err := readFile(path)
	if err != nil {
		return nil, err
	}
	return parse(path, data)
}

func readFile(path string) ([]byte, error) {
	// To open a pipe may wait for ever, and it could not be read again.
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file", path)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxFileBytes+1))
	if len(data) > maxFileBytes {
		return nil, fmt.Errorf("%s is larger than 1 MiB", path)
	}
	return data, err
}

func parse(path string, data []byte) (*Manifest, error) {
	c := readContents(data)
	m := &Manifest{Announce: v1alpha1.AnnounceLayer2}
	if len(c.providers) > 0 {
		m.Announce = cmp.Or(c.providers[0].object.Spec.Announce, m.Announce)
	}
	c.checkOneProvider()
	slices.SortFunc(c.peers, func(a, b *v1alpha1.PeerEndpoint) int { return cmp.Compare(a.Name, b.Name) })
	claimed, addresses := map[hostlb.Socket]string{}, sets.New[netip.Addr]()
	for _, binding := range c.bindings {
		b := c.balancerOf(binding)
		c.claimSockets(binding.place, b.Spec, claimed)
		addresses.Insert(b.Spec.Addresses...)
		m.Balancers = append(m.Balancers, b)
	}
	switch err := protocol.CheckFloatingCount(addresses.UnsortedList()); {
	case err != nil:
		c.mistakes = append(c.mistakes, fmt.Errorf("the bindings have %d addresses: %w", len(addresses), err))
	case len(c.mistakes) == 0 && len(c.bindings) == 0:
		// More likely than a wish to serve nothing is a file that was cut short.
		c.mistakes = append(c.mistakes, errors.New("there is no LBBinding in the file"))
	}
	if len(c.mistakes) > 0 {
		return nil, report(path, c.mistakes)
	}
	return m, nil
}

func report(path string, mistakes []error) error {
	var lines []error
	for _, mistake := range mistakes[:min(len(mistakes), maxMistakes)] {
		// Some of the YAML parser's messages quote the file as it is.
		text := strings.Map(func(r rune) rune {
			if unicode.IsPrint(r) {
				return r
			}
			return unicode.ReplacementChar
		}, mistake.Error())
		lines = append(lines, fmt.Errorf("%s: %.1024s", path, text))
	}
	if more := len(mistakes) - maxMistakes; more > 0 {
		lines = append(lines, fmt.Errorf("%s: and %d more mistakes", path, more))
	}
	return errors.Join(lines...)
}

// checkOneProvider refuses bindings that this host could never hand over, since it joins only one provider.
func (c *contents) checkOneProvider() {
	var name string
	for i, p := range c.providers {
		if i == 0 {
			name = p.object.Name
		} else {
			c.complain(p.place, fmt.Errorf("a host serves one provider, and the file has %q already", name))
		}
	}
	for _, b := range c.bindings {
		own := b.object.Spec.Provider
		if name = cmp.Or(name, own); own != "" && own != name {
			c.complain(b.place, field.Invalid(field.NewPath("spec", "provider"), own, fmt.Sprintf("a host serves one provider, and the file has %q already", name)))
		}
	}
}

// balancerOf takes every peer to be Ready unless it is drained: leases and probes need a server.
func (c *contents) balancerOf(at located[*v1alpha1.LBBinding]) provider.Balancer {
	binding := at.object
	b := provider.Balancer{
		Ref:  provider.Ref{ID: localID(binding.Namespace, binding.Name), Namespace: binding.Namespace, Name: binding.Name},
		Spec: convert.Spec(&binding.Spec),
	}
	b.Spec.Floating = b.Spec.Addresses
	host, _ := hostlb.NewHost("", nil) // The default address is valid.
	if err := host.Check(b.Spec); err != nil {
		c.complain(at.place, err)
	}

	selector, _ := metav1.LabelSelectorAsSelector(binding.Spec.PeerSelector) // It has been validated.
	standbys := convert.Standbys(&binding.Spec)
	var takeTraffic, standBy []int
	for _, peer := range c.peers {
		if peer.Namespace != binding.Namespace || !selector.Matches(labels.Set(peer.Labels)) {
			continue
		}
		backend := convert.Peer(peer)
		backend.Standby = standbys.Matches(labels.Set(peer.Labels))
		if backend.State = provider.BackendReady; peer.Spec.Drain {
			backend.State = provider.BackendDraining
		} else if backend.Weight > 0 && backend.Standby {
			standBy = append(standBy, len(b.Backends))
		} else if backend.Weight > 0 {
			takeTraffic = append(takeTraffic, len(b.Backends))
		}
		b.Backends = append(b.Backends, backend)
	}
	if len(b.Backends) == 0 && !c.incomplete {
		c.complain(at.place, fmt.Errorf("spec.peerSelector: it selects none of the file's PeerEndpoints in the namespace %q", binding.Namespace))
	}
	b.Backends, _ = convert.MuteDuplicates(b.Backends, append(takeTraffic, standBy...), &b.Spec, false)
	return b
}

// claimSockets adds a binding's sockets to claimed, which has the place of each socket's binding.
func (c *contents) claimSockets(place string, spec provider.Spec, claimed map[hostlb.Socket]string) {
	for i, listener := range spec.Listeners {
		for _, address := range spec.Addresses {
			socket := hostlb.Socket{AddrPort: netip.AddrPortFrom(address, listener.Port), Protocol: listener.Protocol}
			if other := claimed[socket]; other != "" && other != place {
				c.complain(place, fmt.Errorf("spec.ports[%d]: %s is taken by %s", i, socket, other))
			} else {
				claimed[socket] = place
			}
		}
	}
}
