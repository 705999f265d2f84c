//go:build e2e

package certificates

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestABindingSaysWhoseCertificateIsOutOfDate(t *testing.T) {
	t.Parallel()
	host := framework.NewBalancer(t, nil)
	// The server calls the balancer host with a certificate from the operator, because it would renew a
	// self-issued one that had expired.
	ca := framework.NewCA(t, "operator")
	pair := ca.Issue(t, "server", nil)
	server := framework.StartServer(t, framework.ServerOptions{ProviderConfig: fmt.Sprintf(
		"providers: [{name: edge, remote: {urls: [%q], certFile: %q, keyFile: %q}}]", host.URL(), pair.CertFile, pair.KeyFile)})
	certDir := server.Issue(t, "balancer", "lb", "--address="+host.Address)
	hostCert, hostCA := filepath.Join(certDir, "tls.crt"), filepath.Join(certDir, "ca.crt")
	goodHostCert, replica, replicaCA := read(t, hostCert), read(t, filepath.Join(server.DataDir, "run", "replica.pem")), read(t, hostCA)
	write := func(file string, content []byte) { framework.Must(t, os.WriteFile(file, content, 0o600)) }
	write(pair.KeyFile, replica)

	for i, test := range []struct {
		file    string
		content []byte
		want    string
	}{
		{hostCert, shifted(t, goodHostCert, server.PKI("balancer-ca"), -2*year), `cannot verify the balancer host: the certificate of "lb" expired at`},
		{pair.CertFile, shifted(t, replica, server.PKI("replica-ca"), -2*year), `this server's client certificate is not valid: the certificate of "replica.peer-apiserver.io" expired at`},
		{hostCA, shifted(t, replicaCA, server.PKI("replica-ca"), 20*year), "check its clock, and the dates of its ca.crt"},
	} {
		write(hostCert, goodHostCert)
		write(pair.CertFile, replica)
		write(hostCA, replicaCA)
		write(test.file, test.content)
		host.RunWith(t, certDir, "--provider=proxy")

		bindings, name := server.Peering.LBBindings("default"), fmt.Sprint("web-", i)
		_, err := bindings.Create(t.Context(), framework.NewBinding(name, "web"), metav1.CreateOptions{})
		framework.Must(t, err)
		framework.Eventually(t, "the binding to name the cause", func() error {
			binding, err := bindings.Get(t.Context(), name, metav1.GetOptions{})
			if err != nil {
				return err
			}
			var messages string
			for _, condition := range binding.Status.Conditions {
				messages += condition.Message + "\n"
			}
			return mentions(messages, test.want)
		})
		host.Stop(t)
	}
}
