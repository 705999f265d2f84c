package dns

import (
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/miekg/dns"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const maxKeyFileBytes = 64 << 10

// keyAlgorithms are those of tsig-keygen, except hmac-md5, which RFC 8945 forbids.
var keyAlgorithms = []string{dns.HmacSHA1, dns.HmacSHA224, dns.HmacSHA256, dns.HmacSHA384, dns.HmacSHA512}

// key is a TSIG key. Its name and algorithm are in canonical form, and its secret is in base64.
type key struct{ name, algorithm, secret string }

// String leaves out the secret, so that a key is safe to print.
func (k key) String() string {
	return fmt.Sprintf("%s (%s)", withoutDot(k.name), withoutDot(k.algorithm))
}

func readKey(path string) (key, error) {
	file, err := os.Open(path)
	if err != nil {
		return key{}, fmt.Errorf("tsigKeyFile: %w", err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxKeyFileBytes+1))
	if err != nil {
		return key{}, fmt.Errorf("tsigKeyFile: %w", err)
	}
	k, err := parseKey(data)
	if err != nil {
		return key{}, fmt.Errorf("tsigKeyFile %s: %w", path, err)
	}
	return k, nil
}

// parseKey reads one key statement of named.conf:
//
//	key "NAME" { algorithm hmac-sha256; secret "BASE64"; };
//
// Its errors give line numbers and never quote the file, because any word might be a misplaced secret.
func parseKey(data []byte) (key, error) {
	if len(data) > maxKeyFileBytes {
		return key{}, fmt.Errorf("the file is larger than %d bytes", maxKeyFileBytes)
	}
	// Editors on Windows add a byte order mark, and some write UTF-16.
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return key{}, err
	}
	p := keyParser{tokens: tokenize(string(text))}
	if len(p.tokens) == 0 {
		return key{}, errors.New("the file has no key; write one with tsig-keygen")
	}

	var k key
	if !p.accept("key") {
		p.fail(`"key", as in the output of tsig-keygen`)
	}
	k.name = p.value("the key's name", canonicalKeyName)
	p.expect("{")
	for p.err == nil && (k.algorithm == "" || k.secret == "") {
		switch {
		case k.algorithm == "" && p.accept("algorithm"):
			k.algorithm = p.value("one of the algorithms hmac-sha1, hmac-sha224, hmac-sha256, hmac-sha384 and hmac-sha512", canonicalAlgorithm)
		case k.secret == "" && p.accept("secret"):
			k.secret = p.value("a secret in base64", canonicalSecret)
		case k.algorithm == "":
			p.fail(`"algorithm"`)
		default:
			p.fail(`"secret"`)
		}
		p.expect(";")
	}
	p.expect("}")
	p.expect(";")
	if len(p.tokens) > 0 {
		p.fail("the end of the file, which must have one key and nothing else")
	}
	if p.err != nil {
		return key{}, p.err
	}
	return k, nil
}

// canonicalKeyName spells a name as it will be when it is read from a reply, escapes included.
func canonicalKeyName(name string) (string, bool) {
	wire := make([]byte, maxNameLength+2)
	if _, err := dns.PackDomainName(dns.Fqdn(name), wire, 0, nil, false); err != nil {
		return "", false
	}
	name, _, err := dns.UnpackDomainName(wire, 0)
	return dns.CanonicalName(name), err == nil && name != "."
}

func canonicalAlgorithm(name string) (string, bool) {
	name = dns.CanonicalName(name)
	return name, slices.Contains(keyAlgorithms, name)
}

// canonicalSecret removes white space, which BIND allows within a secret.
func canonicalSecret(secret string) (string, bool) {
	secret = strings.Join(strings.Fields(secret), "")
	decoded, err := base64.StdEncoding.DecodeString(secret)
	return secret, err == nil && len(decoded) > 0
}

type token struct {
	text string
	line int
}

// tokenPattern matches white space or a comment, as its first group, or else a quoted string, a word or one character.
var tokenPattern = regexp.MustCompile(`(\s+|#.*|//.*|/\*(?s:.*?)\*/)|"[^"]*"|[^\s{};"#/]+|.`)

func tokenize(text string) []token {
	var tokens []token
	line := 1
	for _, match := range tokenPattern.FindAllStringSubmatch(text, -1) {
		if match[1] == "" {
			tokens = append(tokens, token{match[0], line})
		}
		line += strings.Count(match[0], "\n")
	}
	return tokens
}

// keyParser consumes tokens, and keeps the first error.
type keyParser struct {
	tokens []token
	err    error
}

func (p *keyParser) accept(word string) bool {
	if len(p.tokens) == 0 || !strings.EqualFold(p.tokens[0].text, word) {
		return false
	}
	p.tokens = p.tokens[1:]
	return true
}

func (p *keyParser) expect(word string) {
	if !p.accept(word) {
		p.fail(`"` + word + `"`)
	}
}

// value consumes a word or a quoted string, and returns its canonical form.
func (p *keyParser) value(what string, canonical func(string) (string, bool)) string {
	if len(p.tokens) > 0 && !slices.Contains([]string{"{", "}", ";"}, p.tokens[0].text) {
		if value, ok := canonical(strings.Trim(p.tokens[0].text, `"`)); ok {
			p.tokens = p.tokens[1:]
			return value
		}
	}
	p.fail(what)
	return ""
}

func (p *keyParser) fail(expected string) {
	switch {
	case p.err != nil:
	case len(p.tokens) == 0:
		p.err = fmt.Errorf("the file ends early: expected %s", expected)
	default:
		p.err = fmt.Errorf("line %d: expected %s", p.tokens[0].line, expected)
	}
}
