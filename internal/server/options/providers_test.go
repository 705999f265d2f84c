package options

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// With no named default, an LBProvider can become the default later.
func TestServicesNeedANamedDefaultThatCanServeThem(t *testing.T) {
	const service, edge = "{name: dns, service: {}}", "{name: edge, remote: {urls: ['https://127.0.0.1:7443']}}"
	for name, test := range map[string]struct{ config, want string }{
		"no configuration":   {"", ""},
		"service alone":      {"providers: [" + service + "]", ""},
		"service by default": {"default: dns\nproviders: [" + edge + ", " + service + "]", "the default provider, dns, gives no external address"},
		"no default":         {"providers: [" + edge + ", " + service + "]", ""},
		"Nodes not allowed": {
			"default: edge\nproviders: [{name: edge, remote: {urls: ['https://127.0.0.1:7443']}, allow: {nodeSelector: false}}]",
			"the default provider, edge, has allow.nodeSelector: false",
		},
		"another by default": {"default: edge\nproviders: [" + service + ", " + edge + "]", ""},
	} {
		t.Run(name, func(t *testing.T) {
			o := &Options{}
			if test.config != "" {
				o.ProviderConfig = filepath.Join(t.TempDir(), "providers.yaml")
				content := "apiVersion: config.peer-apiserver.io/v1alpha1\nkind: ProviderConfiguration\n" + test.config
				if err := os.WriteFile(o.ProviderConfig, []byte(content), 0o600); err != nil {
					t.Fatal(err)
				}
			}
			if _, err := o.providerConfiguration(); err != nil {
				t.Fatalf("without Services: %v", err)
			}
			o.LoadBalancerClass = "example.com/edge"
			if _, err := o.providerConfiguration(); (err == nil) != (test.want == "") || err != nil && !strings.Contains(err.Error(), test.want) {
				t.Errorf("got %v, want %q", err, test.want)
			}
		})
	}
}
