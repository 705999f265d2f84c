package bootstrap

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"unicode"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	utf "golang.org/x/text/encoding/unicode"
	"sigs.k8s.io/yaml"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

const apiVersion = "apiVersion: peering.peer-apiserver.io/v1alpha1\n"

func object(kind, metadata, spec string) string {
	return fmt.Sprintf("%skind: %s\nmetadata: {%s}\nspec: {%s}\n", apiVersion, kind, metadata, spec)
}

func documents(objects ...string) string { return strings.Join(objects, "---\n") }

var (
	webBinding = object("LBBinding", "name: web", "addresses: [192.0.2.100], peerSelector: {matchLabels: {app: web}}, ports: [{port: 80}]")
	webPeer    = object("PeerEndpoint", "name: a, labels: {app: web}", "addresses: [192.0.2.1], ports: [{port: 8080}]")
	webFile    = documents(webBinding, webPeer)

	compareAddresses = cmpopts.EquateComparable(netip.Addr{}, netip.Prefix{})
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func mustParse(t *testing.T, text string) *Manifest {
	t.Helper()
	m, err := parse("f.yaml", []byte(text))
	must(t, err)
	return m
}

func TestABindingSelectsPeersAsOnAServer(t *testing.T) {
	peer := func(metadata, address, more string) string {
		return object("PeerEndpoint", metadata, "addresses: ["+address+"], ports: [{port: 8080}], "+more)
	}
	got := mustParse(t, documents(
		peer("name: weighted, labels: {app: web}", "192.0.2.3", "weight: 5, lease: {}"),
		peer("name: twin, labels: {app: web}", "192.0.2.1", ""),
		peer("name: drained, labels: {app: web}", "192.0.2.3", "drain: true"),
		peer("name: elsewhere, namespace: other, labels: {app: web}", "192.0.2.4", ""),
		peer("name: db, labels: {app: db}", "192.0.2.5", ""),
		webFile, object("LBProvider", "name: edge", "addresses: [192.0.2.100], announce: Routed"),
	))
	backend := func(name, address string, state provider.BackendState, weight int32) provider.Backend {
		return provider.Backend{
			Name: name, State: state, Weight: weight, Addresses: []netip.Addr{netip.MustParseAddr(address)},
			Ports: []v1alpha1.PeerPort{{Port: 8080, Protocol: v1alpha1.ProtocolTCP}},
		}
	}
	addresses := []netip.Addr{netip.MustParseAddr("192.0.2.100")}
	want := &Manifest{Announce: v1alpha1.AnnounceRouted, Balancers: []provider.Balancer{{
		// Hosts have stored balancers under this ID.
		Ref:  provider.Ref{ID: "bootstrap-82b3ade9d00cd1642a4d420e670d6cd9", Namespace: "default", Name: "web"},
		Spec: provider.Spec{Listeners: []provider.Listener{{Port: 80, Protocol: v1alpha1.ProtocolTCP}}, Addresses: addresses, Floating: addresses},
		Backends: []provider.Backend{
			backend("a", "192.0.2.1", provider.BackendReady, 1),
			backend("drained", "192.0.2.3", provider.BackendDraining, 1),
			backend("twin", "192.0.2.1", provider.BackendReady, 0),
			backend("weighted", "192.0.2.3", provider.BackendReady, 5),
		},
	}}}
	if diff := cmp.Diff(want, got, compareAddresses); diff != "" {
		t.Error(diff)
	}
}

func TestTheExampleIsValid(t *testing.T) {
	m, err := Load("../../examples/manifests/control-plane.yaml")
	must(t, err)
	if m.Announce != v1alpha1.AnnounceLayer2 || len(m.Balancers) != 1 || len(m.Balancers[0].Backends) != 3 {
		t.Errorf("got %+v", m)
	}
}

func TestOtherFormsReadLikeACleanFile(t *testing.T) {
	asJSON := func(text string) string {
		data, err := yaml.YAMLToJSON([]byte(text))
		must(t, err)
		return string(data)
	}
	list := `{"apiVersion": "v1", "kind": "List", "items": [` + asJSON(webBinding) + "," + asJSON(webPeer) + "]}"
	tabbed, err := json.MarshalIndent(json.RawMessage(list), "", "\t")
	must(t, err)
	utf16, err := utf.UTF16(utf.LittleEndian, utf.UseBOM).NewEncoder().String(webFile)
	must(t, err)

	want := mustParse(t, webFile)
	if want.Announce != v1alpha1.AnnounceLayer2 {
		t.Errorf("with no LBProvider, the mode is %q", want.Announce)
	}
	for name, text := range map[string]string{
		"BOM":               "\ufeff" + webFile,
		"BOM and separator": "\ufeff---\n" + webFile,
		"files with a BOM":  documents("\ufeff"+webBinding, "\ufeff"+webPeer),
		"CRLF":              strings.ReplaceAll(webFile, "\n", "\r\n"),
		"CR":                strings.ReplaceAll(webFile, "\n", "\r"),
		"UTF-16":            utf16,
		"empty documents":   documents("", "# nothing\n", webBinding, "", "null\n", webPeer, ""),
		"ends of documents": documents(webBinding+"...\n", webPeer+"...\n"),
		"List":              list,
		"JSON with tabs":    string(tabbed),
		"a list of a kind":  documents(webBinding, apiVersion+"kind: PeerEndpointList\nitems: ["+asJSON(webPeer)+"]\n"),
		"other kinds":       documents("apiVersion: v1\nkind: Namespace\nmetadata: {name: x}\n", webFile, object("Invitation", "name: x", "")),
		"a status":          webBinding + "---\n" + webPeer + "status: {conditions: [{type: Ready, status: 'False'}]}\n",
		"a silent provider": documents(webFile, object("LBProvider", "name: edge", "")),
	} {
		if got, err := parse("f.yaml", []byte(text)); err != nil {
			t.Errorf("%s: %v", name, err)
		} else if diff := cmp.Diff(want, got, compareAddresses); diff != "" {
			t.Errorf("%s: %s", name, diff)
		}
	}
}

func TestEachMistakeIsNamedOnce(t *testing.T) {
	const binding, peer = `f.yaml: document 1 (LBBinding "web"): `, `f.yaml: document 2 (PeerEndpoint "a"): `
	edit := func(from, to string) string { return strings.Replace(webFile, from, to, 1) }
	for text, want := range map[string]string{
		edit("addresses: [192.0.2.100], ", ""):                                                         binding + "spec.addresses: Required",
		edit("192.0.2.100", "192.0.2.300"):                                                             binding + "spec.addresses[0]: Invalid",
		edit("port: 80}", "port: 80, targetport: 1}"):                                                  binding + `unknown field "spec.ports[0].targetport"`,
		edit("port: 80}", "port: http}"):                                                               "spec.ports.port of type int32",
		edit("port: 80}", "port: 80, protocol: SCTP}"):                                                 binding + "spec.ports: port 80 is SCTP",
		edit("peerSelector", "nodeSelector"):                                                           binding + "spec.nodeSelector: Forbidden",
		edit("{app: web}", "{app: db}"):                                                                binding + "spec.peerSelector: it selects none",
		edit("name: a", "name: a, namespace: other"):                                                   `in the namespace "default"`,
		edit("192.0.2.1]", "cp-1]"):                                                                    peer + "spec.addresses[0]: Invalid",
		edit("name: a", "name: a, name: b"):                                                            `document 2: line 8: key "name" already set`,
		edit("[192.0.2.1]", "[192.0.2.1"):                                                              "document 2: yaml: line ",
		edit("v1alpha1", "v1"):                                                                         `document 1: apiVersion: Unsupported value`,
		edit("peering.peer-apiserver.io/v1alpha1", "v1"):                                               `document 1: apiVersion: Unsupported value`,
		edit("LBBinding", "LbBinding"):                                                                 `document 1: kind: Unsupported value: "LbBinding"`,
		edit("kind: LBBinding\n", ""):                                                                  "document 1: it must be an object with an apiVersion and a kind",
		documents("", webFile, "", webPeer):                                                            `document 3 (PeerEndpoint "a"): metadata.name: Duplicate`,
		documents(webFile, "apiVersion: v1\nkind: List\nitems: [text]\n"):                              "document 3, items[0]: it must be an object",
		documents(webFile, "apiVersion: v1\nkind: List\nitems: text\n"):                                "document 3: ",
		documents(webFile, strings.Replace(webBinding, "web", "www", 1)):                               `spec.ports[0]: 192.0.2.100:80 is taken by document 1 (LBBinding "web")`,
		documents(edit("spec: {", "spec: {provider: x, "), object("LBProvider", "name: edge", "")):     binding + "spec.provider: Invalid",
		documents(webFile, object("LBProvider", "name: one", ""), object("LBProvider", "name: b", "")): `document 4 (LBProvider "b"): a host serves one provider`,
		"":      "f.yaml: there is no LBBinding",
		webPeer: "f.yaml: there is no LBBinding",
	} {
		_, err := parse("f.yaml", []byte(text))
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "\n") {
			t.Errorf("got: %v\nwant one line with: %s\nfor:\n%s", err, want, text)
		}
	}
}

func TestAllMistakesAreReportedAtOnce(t *testing.T) {
	bad := object("PeerEndpoint", "name: A", "address: 192.0.2.1")
	_, err := parse("f.yaml", []byte(documents("a: 1\na: 2\n", bad, object("LBBinding", "name: web", "peerSelector: {}"))))
	for _, want := range []string{"already set", `"spec.address"`, "metadata.name: Invalid", "spec.ports: Required", `"web"): spec.addresses: Required`} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("no %q in: %v", want, err)
		}
	}
	_, err = parse("f.yaml", []byte(strings.Repeat("text\n---\n", maxMistakes+7)))
	if err == nil || !strings.HasSuffix(err.Error(), "and 7 more mistakes") {
		t.Errorf("got %v", err)
	}
}

func TestFilesThatCannotBeRead(t *testing.T) {
	dir := t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, "large"), []byte(webFile+strings.Repeat("\n", maxFileBytes)), 0o600))
	must(t, syscall.Mkfifo(filepath.Join(dir, "pipe"), 0o600))
	for name, want := range map[string]string{"large": "larger than 1 MiB", "pipe": "not a regular file", "": "not a regular file", "absent": "no such file"} {
		path := filepath.Join(dir, name)
		if _, err := Load(path); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), path) {
			t.Errorf("%s: got %v", path, err)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(webFile)
	f.Add(documents(webFile, "apiVersion: v1\nkind: List\nitems: [{}]\n", object("LBProvider", "name: edge", "")))
	f.Add(`a: !!int "\e[2J"`)
	f.Fuzz(func(t *testing.T, text string) {
		m, err := parse("f.yaml", []byte(text))
		if err != nil {
			if strings.ContainsFunc(err.Error(), func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }) {
				t.Errorf("a terminal would act on %q", err)
			}
			return
		}
		for _, b := range m.Balancers {
			if len(b.Spec.Floating) == 0 || len(b.Spec.Listeners) == 0 || len(b.Backends) == 0 {
				t.Errorf("it accepted %+v", b)
			}
		}
	})
}

func TestAFileCanHaveStandbysAndBothProtocolsOnAPort(t *testing.T) {
	const common = "addresses: [192.0.2.100], peerSelector: {}, backupSelector: {matchLabels: {app: web}}, "
	m := mustParse(t, documents(
		object("LBBinding", "name: tcp", common+"ports: [{port: 53}]"),
		object("LBBinding", "name: udp", common+"ports: [{port: 53, protocol: UDP}]"),
		webPeer, object("PeerEndpoint", "name: b", "addresses: [192.0.2.2]"),
	))
	if len(m.Balancers) != 2 || !m.Balancers[0].Backends[0].Standby || m.Balancers[0].Backends[1].Standby {
		t.Errorf("got %+v, want two balancers with a as the standby", m.Balancers)
	}
}
