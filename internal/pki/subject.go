package pki

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"slices"

	"k8s.io/apimachinery/pkg/labels"
)

// Subject says whom a certificate is for.
type Subject struct {
	Name string
	// Hosts are the DNS names and IPs that a server certificate is good for.
	Hosts []string
	// Client allows use as a client certificate.
	Client bool

	uri *url.URL
}

func (s Subject) template() *x509.Certificate {
	template := &x509.Certificate{Subject: pkix.Name{CommonName: s.Name}, KeyUsage: x509.KeyUsageDigitalSignature}
	if s.Client {
		template.ExtKeyUsage = append(template.ExtKeyUsage, x509.ExtKeyUsageClientAuth)
	}
	if len(s.Hosts) > 0 {
		template.ExtKeyUsage = append(template.ExtKeyUsage, x509.ExtKeyUsageServerAuth)
	}
	for _, host := range slices.Compact(slices.Sorted(slices.Values(s.Hosts))) {
		if ip := net.ParseIP(host); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	if s.uri != nil {
		template.URIs = []*url.URL{s.uri}
	}
	return template
}

const peerScheme = "peer-apiserver"

// Peer is what a peer's certificate allows it to register. The certificate carries it as the URI
// peer-apiserver://peer?namespace=NS&name=NAME&labels=K=V,K=V&address=IP.
type Peer struct {
	Namespace, Name string
	Labels          labels.Set
	// Addresses, if there are any, are the only ones that the peer may register.
	Addresses []netip.Addr
}

// Subject returns the subject of the peer's certificate.
func (p Peer) Subject() Subject {
	query := url.Values{"namespace": {p.Namespace}, "name": {p.Name}, "labels": {p.Labels.String()}}
	for _, address := range p.Addresses {
		query.Add("address", address.String())
	}
	return Subject{
		Name:   p.Namespace + "/" + p.Name,
		Client: true,
		uri:    &url.URL{Scheme: peerScheme, Host: "peer", RawQuery: query.Encode()},
	}
}

// PeerOf reads a Peer from a certificate. It does not verify the certificate.
func PeerOf(cert *x509.Certificate) (Peer, error) {
	if len(cert.URIs) != 1 || cert.URIs[0].Scheme != peerScheme {
		return Peer{}, errors.New("the certificate names no peer")
	}
	query, err := url.ParseQuery(cert.URIs[0].RawQuery)
	if err != nil {
		return Peer{}, fmt.Errorf("the certificate's URI: %w", err)
	}
	peer := Peer{Namespace: query.Get("namespace"), Name: query.Get("name")}
	if peer.Namespace == "" || peer.Name == "" {
		return Peer{}, errors.New("the certificate lacks the peer's namespace or name")
	}
	if peer.Labels, err = labels.ConvertSelectorToLabelsMap(query.Get("labels")); err != nil {
		return Peer{}, fmt.Errorf("the certificate's labels: %w", err)
	}
	for _, text := range query["address"] {
		address, err := netip.ParseAddr(text)
		if err != nil {
			return Peer{}, fmt.Errorf("the certificate's addresses: %w", err)
		}
		peer.Addresses = append(peer.Addresses, address.Unmap())
	}
	return peer, nil
}
