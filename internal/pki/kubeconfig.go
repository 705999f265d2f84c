package pki

import (
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	certutil "k8s.io/client-go/util/cert"
)

// Kubeconfig returns a self-contained kubeconfig file for a client certificate.
func Kubeconfig(server string, serverCA []byte, client KeyPair, namespace string) ([]byte, error) {
	const name = "peer-apiserver"
	return clientcmd.Write(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{name: {Server: server, CertificateAuthorityData: serverCA}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{name: {ClientCertificateData: client.Cert, ClientKeyData: client.Key}},
		Contexts:       map[string]*clientcmdapi.Context{name: {Cluster: name, AuthInfo: name, Namespace: namespace}},
		CurrentContext: name,
	})
}

// CertificatesIn returns the certificates of a PEM file, without any key that is in it.
func CertificatesIn(path string) ([]byte, error) {
	certs, err := certutil.CertsFromFile(path)
	if err != nil {
		return nil, err
	}
	return certutil.EncodeCertificates(certs...)
}
