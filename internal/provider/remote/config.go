package remote

import (
	"crypto/x509"
	"net/url"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

// maxHosts is low enough for the addresses of all hosts to fit in a binding's status.
const maxHosts = 16

// Config is the remote entry of a provider configuration.
type Config struct {
	// URLs are the balancer hosts. Each gets every balancer.
	URLs []string `json:"urls"`

	// CAFile contains the CA that signed the balancer hosts' certificates.
	CAFile string `json:"caFile,omitempty"`

	// CertFile and KeyFile are this server's client certificate and key. An empty KeyFile
	// means that the key is in CertFile.
	CertFile string `json:"certFile,omitempty"`
	KeyFile  string `json:"keyFile,omitempty"`

	// CheckRevoked, if the server sets it, returns an error for a host's certificate that is revoked.
	// It is called several times a second for each host, and must not block.
	CheckRevoked func(*x509.Certificate) error `json:"-"`
}

// Validate returns every mistake in the configuration. The files may be unset, because the
// server fills in defaults before it calls New.
func (c Config) Validate(path *field.Path) field.ErrorList {
	var errs field.ErrorList
	if len(c.URLs) == 0 {
		errs = append(errs, field.Required(path.Child("urls"), "the URL of each balancer host, such as https://lb1:7443"))
	} else if len(c.URLs) > maxHosts {
		errs = append(errs, field.TooMany(path.Child("urls"), len(c.URLs), maxHosts))
	}
	seen := sets.New[string]()
	for i, text := range c.URLs {
		base := strings.ToLower(strings.TrimRight(text, "/"))
		if !usableURL(text) {
			errs = append(errs, field.Invalid(path.Child("urls").Index(i), text, "must be an https URL such as https://lb1:7443, with no user, query or fragment"))
		} else if seen.Has(base) {
			errs = append(errs, field.Duplicate(path.Child("urls").Index(i), text))
		}
		seen.Insert(base)
	}
	if c.KeyFile != "" && c.CertFile == "" {
		errs = append(errs, field.Required(path.Child("certFile"), "keyFile is set"))
	}
	return errs
}

func usableURL(text string) bool {
	u, err := url.Parse(text)
	if err != nil || u.Scheme != "https" || u.Hostname() == "" || u.User != nil || strings.ContainsAny(text, "?#") {
		return false
	}
	port, err := strconv.ParseUint(u.Port(), 10, 16)
	return u.Port() == "" || err == nil && port > 0
}
