package pki

import (
	kubeconfig "k8s.io/client-go/tools/clientcmd/api/v1"
	"sigs.k8s.io/yaml"
)

// Kubeconfig returns a self-contained kubeconfig file for a client certificate.
func Kubeconfig(server string, serverCA []byte, client KeyPair, namespace string) ([]byte, error) {
	const name = "peer-apiserver"
	return yaml.Marshal(kubeconfig.Config{
		APIVersion: "v1", Kind: "Config",
		Clusters:       []kubeconfig.NamedCluster{{Name: name, Cluster: kubeconfig.Cluster{Server: server, CertificateAuthorityData: serverCA}}},
		AuthInfos:      []kubeconfig.NamedAuthInfo{{Name: name, AuthInfo: kubeconfig.AuthInfo{ClientCertificateData: client.Cert, ClientKeyData: client.Key}}},
		Contexts:       []kubeconfig.NamedContext{{Name: name, Context: kubeconfig.Context{Cluster: name, AuthInfo: name, Namespace: namespace}}},
		CurrentContext: name,
	})
}
