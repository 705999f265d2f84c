package join

import (
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"slices"
	"strings"

	"github.com/spf13/pflag"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// Flags are the two ways to give a program a token.
type Flags struct {
	Token, File string
}

// AddFlags adds --join and --join-file.
func (f *Flags) AddFlags(flags *pflag.FlagSet) {
	flags.StringVar(&f.Token, "join", "", "The `token` that \"kubectl peering invite\" prints. Only the first start needs it.")
	flags.StringVar(&f.File, "join-file", "", "A `file` with the token. Unlike --join, it does not show in the list of processes.")
}

// Given says whether either flag is set.
func (f Flags) Given() bool { return f.Token != "" || f.File != "" }

// programs names the program that takes the tokens of each role.
var programs = map[v1alpha1.CredentialRole]string{
	v1alpha1.CredentialRolePeer:     "peer-agent",
	v1alpha1.CredentialRoleBalancer: "peer-balancer",
	v1alpha1.CredentialRoleReplica:  "peer-apiserver",
}

// Read returns the token, which must be for this role, or nil if neither flag is set.
func (f Flags) Read(role v1alpha1.CredentialRole) (*Token, error) {
	flag, text := "--join", f.Token
	switch {
	case !f.Given():
		return nil, nil
	case f.Token != "" && f.File != "":
		return nil, errors.New("give --join or --join-file, not both")
	case strings.HasPrefix(f.File, tokenVersion+".") && strings.Count(f.File, ".") == tokenFields-1:
		// The error from opening it would quote the secret.
		return nil, errors.New("--join-file takes the name of a file; give the token itself with --join")
	case f.File != "":
		flag = "--join-file"
		var err error
		if text, err = readFile(f.File); err != nil {
			return nil, fmt.Errorf("%s: %w", flag, err)
		}
	}
	token, err := ParseToken(text)
	if err == nil {
		err = checkURLs(token.ServerURLs)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", flag, err)
	}
	if token.Role == role {
		return &token, nil
	}
	owner := "another program"
	if program, known := programs[token.Role]; known {
		owner = program
	}
	return nil, fmt.Errorf("%s: this token is for the role %q, so give it to %s; \"kubectl peering invite %s\" prints one for %s",
		flag, token.Role, owner, role, programs[role])
}

// readFile returns the token in a file, which may hold the whole command that invite printed. The
// file is in UTF-8, or in UTF-16 with a byte order mark, which PowerShell writes.
func readFile(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	text, err := io.ReadAll(transform.NewReader(io.LimitReader(file, 4*maxTokenBytes), unicode.BOMOverride(transform.Nop)))
	tokens := slices.DeleteFunc(strings.Fields(string(text)), func(word string) bool { return !strings.HasPrefix(word, tokenVersion+".") })
	if len(tokens) > 1 {
		return "", fmt.Errorf("%s has more than one token", path)
	}
	return strings.Join(tokens, ""), err
}

// checkURLs refuses all but HTTPS, since only TLS verifies the server.
func checkURLs(servers []string) error {
	if len(servers) == 0 {
		return errors.New("it names no server")
	}
	for _, server := range servers {
		if u, err := url.Parse(server); err != nil || u.Scheme != "https" || u.Hostname() == "" {
			return fmt.Errorf("the server %q is not a URL such as https://192.0.2.1:6443", server)
		}
	}
	return nil
}
