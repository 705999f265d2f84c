package join

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"hash/crc32"
	"regexp"
	"strings"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	tokenVersion = "pa1"
	tokenFields  = 8
	// maxTokenBytes leaves room for many more URLs than an installation has.
	maxTokenBytes = 8 << 10
)

// Token is all that a machine needs to join. As text it is
// pa1.ROLE.NAMESPACE.INVITATION.SECRET.CA-HASH.URLS.CHECKSUM, which needs no quotes in a shell.
type Token struct {
	Role v1alpha1.CredentialRole
	// Namespace and Invitation are DNS labels.
	Namespace, Invitation string
	Secret                string
	// CAHash is the pki.KeyHash of the serving CA.
	CAHash     string
	ServerURLs []string
}

// NewSecret returns at least 128 random bits, as text.
func NewSecret() string { return strings.ToLower(rand.Text()) }

// HashSecret returns what an Invitation stores. A secret is too random to need a salt or a slow hash.
func HashSecret(secret string) string {
	sum := sha256.Sum256([]byte(secret))
	return hex.EncodeToString(sum[:])
}

// Encode returns the token as text. It is not called String, so that no log prints it by accident.
func (t Token) Encode() string {
	urls := base64.RawURLEncoding.EncodeToString([]byte(strings.Join(t.ServerURLs, " ")))
	body := strings.Join([]string{tokenVersion, string(t.Role), t.Namespace, t.Invitation, t.Secret, t.CAHash, urls}, ".")
	return body + "." + checksum(body)
}

// ParseToken reads what Encode wrote. Its errors never quote the text.
func ParseToken(text string) (Token, error) {
	text = strings.TrimSpace(text)
	if !strings.HasPrefix(text, tokenVersion+".") || len(text) > maxTokenBytes {
		return Token{}, errors.New(`this is not a token: one starts with "pa1.", and "kubectl peering invite" prints it`)
	}
	fields := strings.Split(text, ".")
	if len(fields) == tokenFields && fields[7] == checksum(strings.Join(fields[:7], ".")) {
		if urls, err := base64.RawURLEncoding.DecodeString(fields[6]); err == nil {
			return Token{
				Role: v1alpha1.CredentialRole(fields[1]), Namespace: fields[2], Invitation: fields[3],
				Secret: fields[4], CAHash: fields[5], ServerURLs: strings.Fields(string(urls)),
			}, nil
		}
	}
	return Token{}, errors.New("the token is mistyped or cut short; copy it again")
}

// upToSecret matches a token as far as its secret, so also one that is cut short.
var upToSecret = regexp.MustCompile(`\b(` + tokenVersion + `\.(?:peer|balancer|replica)(?:\.[a-z0-9-]+){2}\.)[a-z0-9]+`)

// Redact hides the secret of each token in a message. One may be there because it was given in the wrong place.
func Redact(message string) string { return upToSecret.ReplaceAllString(message, "${1}REDACTED") }

// checksum catches mistakes in copying, so that they need no server to explain them.
func checksum(body string) string { return fmt.Sprintf("%08x", crc32.ChecksumIEEE([]byte(body))) }
