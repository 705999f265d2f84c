package options

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestUnreadableFilesAreAllReportedBeforeAnythingIsWritten(t *testing.T) {
	dir := t.TempDir()
	missing := filepath.Join(dir, "missing")
	o := New()
	o.DataDir, o.ProviderConfig = filepath.Join(dir, "data"), missing
	o.API.CoreAPI.CoreAPIKubeconfigPath = missing
	o.API.SecureServing.ServerCert.CertKey.CertFile, o.API.SecureServing.ServerCert.CertKey.KeyFile = missing, missing
	o.API.Etcd.StorageConfig.Transport.TrustedCAFile = missing
	o.ProbeCertFile, o.ProbeKeyFile = missing, missing
	o.PeerProxy = PeerProxyFiles{CAFile: missing, CertFile: missing, KeyFile: missing}

	_, err := o.Complete()
	if err == nil {
		t.Fatal("the options were accepted")
	}
	for _, want := range []string{
		"credentials for the host cluster", "--provider-config", "--tls-cert-file", "--etcd-cafile",
		"--probe-client-cert-file", "--peer-ca-file", "--proxy-client-cert-file",
	} {
		if !strings.Contains(err.Error(), want) {
			t.Errorf("the error lacks %q:\n%v", want, err)
		}
	}
	if written, _ := os.ReadDir(dir); len(written) > 0 {
		t.Errorf("wrote %v", written)
	}
}

func TestStartUpCannotChangeTheConfigThroughItsCopy(t *testing.T) {
	o := New()
	o.Standalone = true
	config, err := o.Complete()
	if err != nil {
		t.Fatal(err)
	}
	api := config.CopyAPIOptions()
	api.Etcd.StorageConfig.Transport.ServerList = []string{"unix:///etcd.sock"}
	api.SecureServing.BindPort = 1
	if !config.EmbedsEtcd() || config.LocalURL() != "https://127.0.0.1:8443" {
		t.Errorf("EmbedsEtcd is %v, and the URL is %s", config.EmbedsEtcd(), config.LocalURL())
	}
}

func TestTheEtcdCAFileIsFollowedOnlyForTLS(t *testing.T) {
	empty := filepath.Join(t.TempDir(), "ca.crt")
	if err := os.WriteFile(empty, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	// An etcd client takes the first URL's scheme for all of them.
	for servers, wantRefused := range map[string]bool{
		"http://127.0.0.1:1":                     false,
		"HTTP://127.0.0.1:1":                     false,
		"http://127.0.0.1:1,https://127.0.0.1:2": false,
		"https://127.0.0.1:1,http://127.0.0.1:2": true,
		"127.0.0.1:1":                            true,
	} {
		o := New()
		o.Standalone = true
		etcd := &o.API.Etcd.StorageConfig.Transport
		etcd.ServerList, etcd.TrustedCAFile = strings.Split(servers, ","), empty
		if config, err := o.Complete(); (err != nil) != wantRefused || err == nil && config.EtcdCAs != nil {
			t.Errorf("%s: got the error %v; want the empty file refused: %t", servers, err, wantRefused)
		}
	}
}
