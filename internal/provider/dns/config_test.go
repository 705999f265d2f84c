package dns

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func testConfig(t *testing.T, server string) Config {
	t.Helper()
	file := filepath.Join(t.TempDir(), "peers.key")
	if err := os.WriteFile(file, []byte(testKeyFile), 0o600); err != nil {
		t.Fatal(err)
	}
	return Config{Server: server, Zone: "Example.com", TSIGKeyFile: file}
}

func TestTheServerGetsAPort(t *testing.T) {
	for server, want := range map[string]string{
		"192.0.2.53":         "192.0.2.53:53",
		"ns.example.com.":    "ns.example.com.:53",
		"ns.example.com:530": "ns.example.com:530",
		"2001:db8::53":       "[2001:db8::53]:53",
		"[2001:db8::53]":     "[2001:db8::53]:53",
		"[2001:db8::53]:530": "[2001:db8::53]:530",
	} {
		if got, err := serverAddress(server); got != want {
			t.Errorf("%s: got %q, %v, want %q", server, got, err, want)
		}
	}
}

func TestMistakesInTheConfigurationAreNamed(t *testing.T) {
	for _, test := range []struct {
		edit func(*Config)
		want string
	}{
		{func(c *Config) { c.Server = "" }, "dns.server: Required"},
		{func(c *Config) { c.Server = "dns://ns" }, "dns.server: Invalid"},
		{func(c *Config) { c.Server = ":53" }, "must be a host name or an IP address"},
		{func(c *Config) { c.Server = "ns:0" }, "its port must be"},
		{func(c *Config) { c.Zone = "" }, "dns.zone: Required"},
		{func(c *Config) { c.Zone = "." }, "dns.zone: Invalid"},
		{func(c *Config) { c.Zone = strings.Repeat("a", 64) + ".com" }, "dns.zone: Invalid"},
		{func(c *Config) { c.TSIGKeyFile = "" }, "dns.tsigKeyFile: Required"},
		{func(c *Config) { c.TSIGKeyFile += ".missing" }, "peers.key.missing: no such file"},
		{func(c *Config) { c.TSIGKeyFile = filepath.Dir(c.TSIGKeyFile) }, "is a directory"},
		{func(c *Config) { c.TTLSeconds = new(int32(-1)) }, "dns.ttlSeconds: Invalid"},
	} {
		config := testConfig(t, "127.0.0.1")
		test.edit(&config)
		if _, err := New(config); !strings.Contains(fmt.Sprint(err), test.want) {
			t.Errorf("%+v: got %v, want %q", config, err, test.want)
		}
	}
}
