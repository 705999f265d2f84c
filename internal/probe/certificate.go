package probe

import "crypto/tls"

// CertificateFiles returns a Target.ClientCertificate that reads the files at each
// handshake, so that they can be rotated. It fails if they are of no use now.
func CertificateFiles(certFile, keyFile string) (func(*tls.CertificateRequestInfo) (*tls.Certificate, error), error) {
	read := func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		pair, err := tls.LoadX509KeyPair(certFile, keyFile)
		return &pair, err
	}
	if _, err := read(nil); err != nil {
		return nil, err
	}
	return read, nil
}
