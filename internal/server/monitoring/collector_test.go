package monitoring

import (
	"math"
	"path/filepath"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	genericapiserver "k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/dynamiccertificates"

	"github.com/peer-apiserver/peer-apiserver/internal/pki"
)

func TestEachServedCertificateIsLabelledByItsPurpose(t *testing.T) {
	cas, err := pki.Open(t.TempDir(), time.Now())
	if err != nil {
		t.Fatal(err)
	}
	served := func(name string, hours time.Duration) dynamiccertificates.SNICertKeyContentProvider {
		pair, err := cas[pki.Serving].Issue(pki.Subject{Name: name, Hosts: []string{name}}, hours*time.Hour)
		if err != nil {
			t.Fatal(err)
		}
		content, err := dynamiccertificates.NewStaticSNICertKeyContent(name, pair.Cert, pair.Key, name)
		if err != nil {
			t.Fatal(err)
		}
		return content
	}
	c := collector{Sources: Sources{ReplicaCredentialFile: filepath.Join(t.TempDir(), "absent.pem"), Listener: &genericapiserver.SecureServingInfo{
		Cert: served("localhost", 1),
		SNICerts: []dynamiccertificates.SNICertKeyContentProvider{
			served(genericapiserver.LoopbackClientServerNameOverride, 2), served("replica.peer-apiserver.io", 3), served("a.example", 5), served("b.example", 4),
		},
	}}}
	hoursLeft := map[string]float64{}
	for name, expiry := range c.certificateExpiries() {
		hoursLeft[name] = math.Round(time.Until(expiry).Hours())
	}
	if diff := cmp.Diff(map[string]float64{"serving": 1, "loopback": 2, "replica": 3, "sni": 4}, hoursLeft); diff != "" {
		t.Errorf("hours left (-want +got):\n%s", diff)
	}
}
