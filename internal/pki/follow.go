package pki

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"

	certutil "k8s.io/client-go/util/cert"
	"k8s.io/klog/v2"
)

// The Follow functions are how every program reloads a certificate file. Each reads its
// files, and fails if they are unusable. It returns a getter that reads them again at
// each call, so call the getter for each connection, not for each request. If the files
// have become unusable, as between the two writes of a renewal, it returns the last
// good value. With no path, as from a flag that is not set, the getter and the error are nil.
//
// The files of the API server's own listener and of pkg/peerproxy are followed by
// k8s.io/apiserver's dynamiccertificates, which is too large to link into the agent.

// FollowCAs follows a bundle of CA certificates.
func FollowCAs(path string) (func() *x509.CertPool, error) {
	return follow(func(pems [][]byte) (*x509.CertPool, error) { return certutil.NewPoolFromBytes(pems[0]) }, path)
}

// FollowCertificates follows the certificates in a file, as PEM without any key that is beside them.
func FollowCertificates(path string) (func() []byte, error) {
	return follow(func(pems [][]byte) ([]byte, error) { return OnlyCertificates(pems[0]) }, path)
}

// OnlyCertificates returns the certificates in PEM data, without any key that is beside them.
func OnlyCertificates(data []byte) ([]byte, error) {
	certs, err := certutil.ParseCertsPEM(data)
	if err != nil {
		return nil, err
	}
	return certutil.EncodeCertificates(certs...)
}

// FollowKeyPair follows a certificate and its key, which may share a file.
func FollowKeyPair(certPath, keyPath string) (func() *tls.Certificate, error) {
	return follow(func(pems [][]byte) (*tls.Certificate, error) {
		pair, err := tls.X509KeyPair(pems[0], pems[1])
		return &pair, err
	}, certPath, keyPath)
}

func follow[T any](parse func(pems [][]byte) (T, error), paths ...string) (func() T, error) {
	if strings.Join(paths, "") == "" {
		return nil, nil
	}
	f := &follower[T]{paths: paths, parse: parse}
	if err := f.reload(); err != nil {
		return nil, err
	}
	return f.current, nil
}

// follower keeps the last good value that was parsed from some files.
type follower[T any] struct {
	paths []string
	parse func(pems [][]byte) (T, error)

	mu    sync.Mutex
	value T
	// pems is the content that value came from, so that unchanged files are not parsed again.
	pems [][]byte
	// failing makes a run of failed reloads one log line.
	failing bool
}

func (f *follower[T]) current() T {
	f.mu.Lock()
	defer f.mu.Unlock()
	err := f.reload()
	if err != nil && !f.failing {
		klog.Background().Error(err, "Cannot reload TLS files; using the last good ones")
	}
	f.failing = err != nil
	return f.value
}

func (f *follower[T]) reload() (err error) {
	pems := make([][]byte, len(f.paths))
	for i, path := range f.paths {
		if pems[i], err = readPEM(path); err != nil {
			return err
		}
	}
	if slices.EqualFunc(pems, f.pems, bytes.Equal) {
		return nil
	}
	value, err := f.parse(pems)
	if err != nil {
		return fmt.Errorf("%s: %w", strings.Join(f.paths, " with the key "), err)
	}
	f.value, f.pems = value, pems
	return nil
}

// readPEM drops a byte order mark, which would hide the file's first PEM block.
func readPEM(path string) ([]byte, error) {
	content, err := os.ReadFile(path)
	if err == nil && len(content) == 0 {
		return nil, fmt.Errorf("%s is empty", path)
	}
	return bytes.TrimPrefix(content, []byte("\ufeff")), err
}

// CertificatesIn returns the certificates of a PEM file, without any key that is beside them.
func CertificatesIn(path string) ([]byte, error) {
	current, err := FollowCertificates(path)
	if err != nil {
		return nil, err
	}
	return current(), nil
}
