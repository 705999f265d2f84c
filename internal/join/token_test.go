package join

import (
	"encoding/base64"
	"fmt"
	"math/rand/v2"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

var sampleToken = Token{
	Role: v1alpha1.CredentialRolePeer, Namespace: "prod", Invitation: "peer-x7k2p", Secret: "abcdefghijklmnopqrstuvwxyz",
	CAHash: strings.Repeat("0123456789abcdef", 4), ServerURLs: []string{"https://192.0.2.1:8443", "https://[2001:db8::1]:8443"},
}

func TestParseTokenSaysWhatIsWrongWithoutQuoting(t *testing.T) {
	text := sampleToken.Encode()
	withChecksum := func(body string) string { return body + "." + checksum(body) }
	for name, tc := range map[string]struct{ text, want string }{
		"as printed":        {text, ""},
		"from a file":       {" " + text + "\r\n", ""},
		"empty":             {"", "not a token"},
		"the secret alone":  {sampleToken.Secret, "not a token"},
		"the whole command": {"peer-agent --join " + text, "not a token"},
		"a later version":   {withChecksum("pa2" + text[3:len(text)-9]), "not a token"},
		"too long":          {text + strings.Repeat("0", maxTokenBytes), "not a token"},
		"cut short":         {text[:len(text)-1], "mistyped or cut short"},
		"wrapped":           {text[:80] + "\n" + text[80:], "mistyped or cut short"},
		"pasted twice":      {text + text, "mistyped or cut short"},
		"a field too many":  {withChecksum(text), "mistyped or cut short"},
		"URLs not base64":   {withChecksum("pa1.peer.prod.x." + sampleToken.Secret + ".hash.!"), "mistyped or cut short"},
	} {
		t.Run(name, func(t *testing.T) {
			got, err := ParseToken(tc.text)
			switch {
			case tc.want == "":
				if diff := cmp.Diff(sampleToken, got); err != nil || diff != "" {
					t.Errorf("error %v, (-want +got):\n%s", err, diff)
				}
			case err == nil || !strings.Contains(err.Error(), tc.want) || strings.Contains(err.Error(), sampleToken.Secret):
				t.Errorf("got the error %v, want one with %q and without the secret", err, tc.want)
			}
		})
	}
}

// Tokens and Invitations outlive a release, so neither the text nor the hash may change.
func TestTokenFormatIsStable(t *testing.T) {
	token := Token{Role: "peer", Namespace: "n", Invitation: "i", Secret: "abc", CAHash: "00", ServerURLs: []string{"https://a", "https://b"}}
	if got, want := token.Encode(), "pa1.peer.n.i.abc.00.aHR0cHM6Ly9hIGh0dHBzOi8vYg.0f3df1ad"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	if got, want := HashSecret("abc"), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"; got != want {
		t.Errorf("got the hash %s, want %s", got, want)
	}
}

func TestTokensSurviveAShellAndShowEverySlip(t *testing.T) {
	const alphabet = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"
	needsNoQuotes := regexp.MustCompile(`^[\w.-]+$`)
	for seed := range uint64(50) {
		random := rand.New(rand.NewPCG(seed, 0))
		token := sampleToken
		token.Secret, token.Invitation, token.ServerURLs = HashSecret(fmt.Sprint(seed))[:26], fmt.Sprint("peer-", random.Uint32()), nil
		for range random.IntN(17) {
			token.ServerURLs = append(token.ServerURLs, fmt.Sprintf("https://[2001:db8::%x]:%d", random.IntN(1<<16), random.IntN(1<<16)))
		}
		text := token.Encode()
		got, err := ParseToken(text)
		if diff := cmp.Diff(token, got, cmpopts.EquateEmpty()); err != nil || diff != "" || !needsNoQuotes.MatchString(text) {
			t.Fatalf("seed %d: %s: error %v, (-want +got):\n%s", seed, text, err, diff)
		}
		for i := range len(text) - 1 {
			typed := string(alphabet[random.IntN(len(alphabet))])
			for slip, wrong := range map[string]string{
				"cut": text[:i], "dropped": text[:i] + text[i+1:], "added": text[:i] + typed + text[i:],
				"replaced": text[:i] + typed + text[i+1:], "swapped": text[:i] + text[i+1:i+2] + text[i:i+1] + text[i+2:],
			} {
				if _, err := ParseToken(wrong); err == nil && wrong != text {
					t.Fatalf("seed %d: accepted with a character %s at %d", seed, slip, i)
				}
			}
		}
	}
}

func TestSecretsAreLongAndDiffer(t *testing.T) {
	// 26 characters of base32 are 130 bits.
	if a, b := NewSecret(), NewSecret(); a == b || !regexp.MustCompile(`^[a-z2-7]{26,}$`).MatchString(a) {
		t.Errorf("got the secrets %s and %s", a, b)
	}
}

func FuzzParseToken(f *testing.F) {
	text := sampleToken.Encode()
	f.Add(text[:strings.LastIndex(text, ".")])
	f.Add("pa1......")
	f.Add("pa1.a.b.c.d.e." + base64.RawURLEncoding.EncodeToString([]byte(" \xff\n x")))
	f.Fuzz(func(t *testing.T, body string) {
		// The fuzzer would never find a checksum by itself.
		for _, text := range []string{body, body + "." + checksum(body)} {
			token, err := ParseToken(text)
			if err != nil {
				continue
			}
			// Encoding can only shorten the URLs.
			again, err := ParseToken(token.Encode())
			if diff := cmp.Diff(token, again, cmpopts.EquateEmpty()); err != nil || diff != "" {
				t.Errorf("encoded again: error %v, (-first +second):\n%s", err, diff)
			}
		}
	})
}

func TestRedactHidesOnlySecrets(t *testing.T) {
	token := sampleToken
	whole := token.Encode()
	cutShort := whole[:strings.Index(whole, token.Secret)+len(token.Secret)]
	for _, text := range []string{whole, cutShort, fmt.Sprintf("unexpected argument %q, and %s", whole, whole), "open /tmp/" + whole + ": no such file"} {
		if got, want := Redact(text), strings.ReplaceAll(text, token.Secret, "REDACTED"); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	for _, text := range []string{`one starts with "pa1.", and kubectl prints it. So.me.thing.else`, "spa1.eu.example.com.internal", "pa1.eu.example.com.internal"} {
		if got := Redact(text); got != text {
			t.Errorf("%s became %s", text, got)
		}
	}
}
