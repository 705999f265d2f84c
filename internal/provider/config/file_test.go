package config

import (
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/google/go-cmp/cmp"
)

const (
	header = "apiVersion: config.peer-apiserver.io/v1alpha1\nkind: ProviderConfiguration\n"
	clean  = header + `default: local
providers:
- name: local
  proxy: {bindAddress: 127.0.0.1}
  allow: {ports: [443, "1024-9999"], namespaces: []}
- {name: far, remote: {urls: ["https://lb1:7443"]}}
`
)

func TestAFileReadsTheSameHoweverItWasSaved(t *testing.T) {
	want, err := decode([]byte(clean))
	if err != nil || len(want.Validate(false)) > 0 || want.Providers[0].Allow.Namespaces == nil {
		t.Fatalf("got %+v, %v", want, err)
	}
	var wide []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + clean)) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	for name, text := range map[string]string{
		"with a BOM":           "\ufeff" + clean,
		"with CRLF":            strings.ReplaceAll("---\n"+clean+"---\n", "\n", "\r\n"),
		"as UTF-16":            string(wide),
		"with empty documents": "# providers\n---\n---\n" + clean + "---\n# end\n",
		"with no last newline": strings.TrimSpace(clean),
	} {
		got, err := decode([]byte(text))
		if err != nil {
			t.Errorf("%s: %v", name, err)
		} else if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("%s:\n%s", name, diff)
		}
	}
}

func TestMistakesAreNamed(t *testing.T) {
	for text, want := range map[string]string{
		"":                         "empty",
		clean + "---\n" + clean:    "more than one document",
		"providers: []":            "apiVersion config.peer-apiserver.io/v1alpha1",
		clean + "default: far\n":   `"default" already set`,
		strings.Repeat("#", 1<<21): "larger than",
		header + "providers: []":   "at least one",
		header + "providers: [{name: a, proxy: {bindaddress: x}}]":                  `unknown field "providers[0].proxy.bindaddress"`,
		header + "providers: [{name: a, proxy: {bindAddress: x}}]":                  "providers[0].proxy.bindAddress",
		header + "providers: [{name: a, proxy: }]":                                  "proxy: {}",
		header + "providers: [{name: a, proxy: {}, haproxy: {stateDir: d}}]":        "exactly one",
		header + "providers: [{name: a, proxy: {}}, {name: a, proxy: {}}]":          "Duplicate",
		header + "providers: [{name: a, dns: {}}]":                                  "providers[0].dns.tsigKeyFile: Required",
		header + "providers: [{name: a, service: {}}]":                              "needs a host cluster",
		header + "providers: [{name: a, proxy: {}, allow: {ports: [9-1]}}]":         "providers[0].allow.ports[0]",
		header + "providers: [{name: a, proxy: {}, allow: {addresses: [1.2.3.4]}}]": "must be a CIDR",
		header + "default: b\nproviders: [{name: a, proxy: {}}]":                    `supported values: "a"`,
	} {
		config, err := decode([]byte(text))
		if err == nil {
			err = config.Validate(false).ToAggregate()
		}
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.200q: got %v, want %q", text, err, want)
		}
	}
}

func TestALimitWithNoValueAllowsNothing(t *testing.T) {
	for limit, want := range map[string]Allow{
		"namespaces": {Namespaces: []string{}},
		"ports":      {Ports: []PortRange{}},
		"addresses":  {Addresses: []string{}},
		"parameters": {Parameters: []string{}},
		// Read as false, it would stop a server that handles Services from starting.
		"nodeSelector": {},
	} {
		config, err := decode([]byte(header + "providers:\n- {name: a, proxy: {}}\n- name: b\n  proxy: {}\n  allow:\n    " + limit + ":\n    # - x\n"))
		if err != nil || len(config.Validate(false)) > 0 {
			t.Fatalf("%s: got %+v, %v", limit, config, err)
		}
		if diff := cmp.Diff([]Allow{{}, want}, []Allow{config.Providers[0].Allow, config.Providers[1].Allow}); diff != "" {
			t.Errorf("%s:\n%s", limit, diff)
		}
		if len(config.Warnings) != 1 || !strings.Contains(config.Warnings[0].Error(), "providers[1].allow."+limit) {
			t.Errorf("%s: the warnings are %v", limit, config.Warnings)
		}
	}
}

func FuzzAValidConfigurationHasItsDefault(f *testing.F) {
	f.Add([]byte(clean))
	f.Add([]byte(header + "providers: [{name: a, proxy: {}, allow: {ports: [{}]}}]"))
	f.Fuzz(func(t *testing.T, data []byte) {
		config, err := decode(data)
		if err != nil || len(config.Validate(true)) > 0 {
			return
		}
		for _, entry := range config.Providers {
			if config.Default == "" || config.Default == entry.Name {
				return
			}
		}
		t.Errorf("accepted %+v", config)
	})
}
