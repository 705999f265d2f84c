package join

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/text/encoding/unicode"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func peerToken(caHash string, servers ...string) Token {
	return Token{Role: v1alpha1.CredentialRolePeer, Namespace: "prod", Invitation: "peer-1", Secret: NewSecret(), CAHash: caHash, ServerURLs: servers}
}

func fileWith(t *testing.T, content string) string {
	path := filepath.Join(t.TempDir(), "token")
	must(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func TestATokenFileMayBeSavedByAnyEditor(t *testing.T) {
	want := peerToken("00", "https://server.test")
	text := want.Encode()
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text + "\r\n")
	must(t, err)
	for name, content := range map[string]string{
		"no newline": text, "CRLF": text + "\r\n", "BOM": "\ufeff" + text + "\n", "blank lines": "\n \t" + text + "\u00a0\n\n", "UTF-16": utf16,
		"the whole command": "peer-agent --join " + text + "\n",
	} {
		got, err := Flags{File: fileWith(t, content)}.Read(v1alpha1.CredentialRolePeer)
		if diff := cmp.Diff(&want, got); diff != "" {
			t.Errorf("%s: %v\n%s", name, err, diff)
		}
	}
}

func TestABadTokenIsExplainedAndNeverQuoted(t *testing.T) {
	token := peerToken("00", "https://server.test")
	changed := func(change func(*Token)) string {
		other := token
		change(&other)
		return other.Encode()
	}
	text := token.Encode()
	for want, flags := range map[string]Flags{
		"not both":                 {Token: text, File: fileWith(t, text)},
		"--join: the token is mis": {Token: text[:len(text)-1]},
		"this is not a token":      {File: fileWith(t, "\n")},
		"more than one token":      {File: fileWith(t, text+"\n"+text)},
		"no such file":             {File: filepath.Join(t.TempDir(), "absent")},
		"takes the name of a file": {File: text},
		"give it to peer-balancer": {Token: changed(func(t *Token) { t.Role = v1alpha1.CredentialRoleBalancer })},
		"give it to another":       {Token: changed(func(t *Token) { t.Role = "later" })},
		"is not a URL such as":     {Token: changed(func(t *Token) { t.ServerURLs = []string{"https://a.test", "http://b.test"} })},
		"names no server":          {Token: changed(func(t *Token) { t.ServerURLs = nil })},
	} {
		if _, err := flags.Read(v1alpha1.CredentialRolePeer); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), token.Secret) {
			t.Errorf("got the error %v, want one with %q", err, want)
		}
	}
}

func TestNamesFromHostnames(t *testing.T) {
	for hostname, want := range map[string][2]string{
		"db-1":              {"db-1", "db-1"},
		"DB_1.Example.com.": {"db-1.example.com", "db-1"},
		"Anna's PC..lan":    {"anna-s-pc.lan", "anna-s-pc"},
		"(none)":            {"none", "none"},
		"__":                {"", ""},
	} {
		if got := [2]string{nameFromHostname(hostname, v1alpha1.CredentialRolePeer), nameFromHostname(hostname, v1alpha1.CredentialRoleBalancer)}; got != want {
			t.Errorf("%q gave %q, want %q", hostname, got, want)
		}
	}
}

func FuzzNameFromHostname(f *testing.F) {
	f.Add("DB_1.example.com")
	f.Add(strings.Repeat("a", 62) + "-b." + strings.Repeat("c.", 150))
	f.Fuzz(func(t *testing.T, hostname string) {
		if name := nameFromHostname(hostname, v1alpha1.CredentialRolePeer); name != "" && len(validation.IsDNS1123Subdomain(name)) > 0 {
			t.Errorf("the peer's name %q is not valid", name)
		}
		if name := nameFromHostname(hostname, v1alpha1.CredentialRoleBalancer); name != "" && len(validation.IsDNS1123Label(name)) > 0 {
			t.Errorf("the balancer host's name %q is not valid", name)
		}
	})
}
