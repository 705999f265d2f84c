package pki

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/hkdf"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"fmt"
)

// derivedFrom has the roles whose CA is computed from another role's, and never stored. So replicas
// that share the older CAs agree on a new one with no file copied, and every backup has it.
// Whoever has the parent's key can compute the CA, so the parent must be the more powerful role.
var derivedFrom = map[Role]Role{Viewer: Admin, Etcd: Replica}

// derive returns the CA of a role, with a key that depends only on that role and on this CA's key.
// It is valid for as long as this CA. Its certificate differs between calls, but each verifies what the others issued.
func (ca *CA) derive(role Role) (*CA, error) {
	secret, err := secretOf(ca.signer)
	if err != nil {
		return nil, err
	}
	// One output in four billion is not a valid P-256 key.
	for attempt := 0; ; attempt++ {
		// A change to any of these arguments would revoke every certificate of the role.
		raw, err := hkdf.Key(sha256.New, secret, nil, fmt.Sprintf("peer-apiserver derived CA/%s/%d", role, attempt), sha256.Size)
		if err != nil {
			return nil, err
		}
		if key, err := ecdsa.ParseRawPrivateKey(elliptic.P256(), raw); err == nil {
			return signCA(&x509.Certificate{Subject: role.caName()}, key, ca.cert.NotBefore, ca.cert.NotAfter)
		}
	}
}

// DeriveKey returns 32 secret bytes that depend only on the purpose and on this CA's key, so every replica gets the same.
func (ca *CA) DeriveKey(purpose string) ([]byte, error) {
	secret, err := secretOf(ca.signer)
	if err != nil {
		return nil, err
	}
	return hkdf.Key(sha256.New, secret, nil, "peer-apiserver derived key/"+purpose, sha256.Size)
}

// secretOf returns the private part of a key, which is the same whichever format its file has.
func secretOf(key crypto.Signer) ([]byte, error) {
	switch key := key.(type) {
	case *ecdsa.PrivateKey:
		return key.Bytes()
	case *rsa.PrivateKey:
		return key.D.Bytes(), nil
	case ed25519.PrivateKey:
		return key.Seed(), nil
	}
	return nil, fmt.Errorf("cannot derive a CA from a key of type %T", key)
}
