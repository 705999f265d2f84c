package dns

import (
	"fmt"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/miekg/dns"
)

const (
	// The secret has two slashes, which outside quotes would start a comment.
	testSecret  = "c2VjcmV0IG9mIHRoZSB0ZXN0//8="
	testKeyFile = "key \"peers\" {\n\talgorithm hmac-sha256;\n\tsecret \"" + testSecret + "\";\n};\n"
)

func editedKeyFile(oldAndNew ...string) string {
	return strings.NewReplacer(oldAndNew...).Replace(testKeyFile)
}

func TestAKeyFileReadsTheSameHoweverItWasSaved(t *testing.T) {
	var wide []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + testKeyFile)) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	for name, text := range map[string]string{
		"as written":       testKeyFile,
		"with a BOM":       "\ufeff" + testKeyFile,
		"as UTF-16":        string(wide),
		"with CRLF":        editedKeyFile("\n", "\r\n"),
		"on one line":      editedKeyFile("\n", "", "\t", ""),
		"with comments":    "# key \"old\" {\n/* secret \"b2xk\";\n*/" + editedKeyFile(";\n", "; // it's \"new\r\n"),
		"in upper case":    editedKeyFile("key", "KEY", "peers", "Peers.", "hmac-sha256", "HMAC-SHA256"),
		"quoted otherwise": editedKeyFile(`"peers"`, "peers", "hmac-sha256", `"hmac-sha256"`),
		"a wrapped secret": editedKeyFile("IG9m", "IG\n  9m"),
		"the secret first": `key peers { secret "` + testSecret + `"; algorithm hmac-sha256; };`,
	} {
		if got, err := parseKey([]byte(text)); err != nil || got != (key{"peers.", dns.HmacSHA256, testSecret}) {
			t.Errorf("%s: got %#v, %v", name, got, err)
		}
	}
}

func TestMistakesInAKeyFileAreNamedWithoutTheSecret(t *testing.T) {
	for text, want := range map[string]string{
		"# nothing\n":                                 "has no key",
		strings.Repeat(" ", 1<<17):                    "larger than",
		testSecret:                                    `line 1: expected "key"`,
		testKeyFile + testKeyFile:                     "line 5: expected the end of the file",
		editedKeyFile("};", ""):                       `ends early: expected "}"`,
		editedKeyFile(`"peers"`, ""):                  "line 1: expected the key's name",
		editedKeyFile("peers", "a..b"):                "line 1: expected the key's name",
		editedKeyFile("sha256", "md5"):                "line 2: expected one of the algorithms",
		editedKeyFile("hmac-sha256", testSecret):      "line 2: expected one of the algorithms",
		editedKeyFile("sha256;", "sha256"):            `line 3: expected ";"`,
		editedKeyFile("algorithm hmac-sha256;", ""):   `line 4: expected "algorithm"`,
		editedKeyFile("secret ", ""):                  `line 3: expected "secret"`,
		editedKeyFile(testSecret, ""):                 "line 3: expected a secret in base64",
		editedKeyFile(testSecret, testSecret+"!"):     "line 3: expected a secret in base64",
		editedKeyFile(testSecret+`"`, testSecret):     "line 3: expected a secret in base64",
		editedKeyFile("\tsecret", "\t/* open secret"): `line 3: expected "secret"`,
	} {
		if _, err := parseKey([]byte(text)); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), testSecret[:8]) {
			t.Errorf("%.100q: got %v, want %q", text, err, want)
		}
	}
}

func TestAPrintedKeyHasNoSecret(t *testing.T) {
	if got, want := fmt.Sprintf("%+v", key{"peers.", dns.HmacSHA256, testSecret}), "peers (hmac-sha256)"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func FuzzAnAcceptedKeyCanSign(f *testing.F) {
	f.Add([]byte(testKeyFile))
	f.Add([]byte("\ufeff/* a */ key \"A b\\046\" { secret YQ==; algorithm hmac-sha1; }; # b"))
	f.Fuzz(func(t *testing.T, data []byte) {
		k, err := parseKey(data)
		if err != nil {
			return
		}
		signed, _, err := dns.TsigGenerate(new(dns.Msg).SetQuestion("example.com.", dns.TypeSOA).SetTsig(k.name, k.algorithm, 300, 1), k.secret, "", false)
		if err != nil {
			t.Fatalf("cannot sign with %#v: %v", k, err)
		}
		// The secret of a reply is looked up by this name.
		if read := new(dns.Msg); read.Unpack(signed) != nil || read.IsTsig().Hdr.Name != k.name {
			t.Errorf("the name of %#v is read back as %v", k, read)
		}
	})
}
