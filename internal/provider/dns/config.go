package dns

import (
	"errors"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"
)

const (
	defaultPort       = "53"
	defaultTTLSeconds = 5
	maxTTLSeconds     = 24 * 60 * 60
)

// Config is the provider's entry in the provider configuration.
type Config struct {
	// Server is the zone's primary server, as HOST or HOST:PORT. It is reached over TCP.
	Server string `json:"server"`
	// Zone is the name of the zone, which is where its SOA record is.
	Zone string `json:"zone"`
	// TSIGKeyFile has one key, as tsig-keygen writes it. It is read again for each call.
	TSIGKeyFile string `json:"tsigKeyFile"`
	// TTLSeconds is the TTL of every record. Nil means 5.
	TTLSeconds *int32 `json:"ttlSeconds,omitempty"`
}

// TTL is how long a resolver may go on giving out a record that has been removed.
func (c Config) TTL() time.Duration {
	return time.Duration(ptr.Deref(c.TTLSeconds, defaultTTLSeconds)) * time.Second
}

// Validate returns what is wrong with the configuration. It does not read the key file.
func (c Config) Validate(path *field.Path) field.ErrorList {
	var errs field.ErrorList
	if c.Server == "" {
		errs = append(errs, field.Required(path.Child("server"), "name the zone's primary server"))
	} else if _, err := serverAddress(c.Server); err != nil {
		errs = append(errs, field.Invalid(path.Child("server"), c.Server, err.Error()))
	}
	if c.Zone == "" {
		errs = append(errs, field.Required(path.Child("zone"), "name the zone to update"))
	} else if !isHostName(c.Zone) {
		errs = append(errs, field.Invalid(path.Child("zone"), c.Zone, "must be a domain name of letters, digits and hyphens, such as peers.example.com"))
	}
	if c.TSIGKeyFile == "" {
		errs = append(errs, field.Required(path.Child("tsigKeyFile"), "name a file that tsig-keygen has written"))
	}
	if ttl := c.TTLSeconds; ttl != nil && (*ttl < 0 || *ttl > maxTTLSeconds) {
		errs = append(errs, field.Invalid(path.Child("ttlSeconds"), *ttl, validation.InclusiveRangeError(0, maxTTLSeconds)))
	}
	return errs
}

// serverAddress returns Config.Server with its port.
func serverAddress(server string) (string, error) {
	host, port, err := net.SplitHostPort(server)
	if err != nil {
		host, port = strings.TrimSuffix(strings.TrimPrefix(server, "["), "]"), defaultPort
	}
	if _, err := netip.ParseAddr(host); err != nil && !isHostName(host) {
		return "", errors.New("must be a host name or an IP address, with an optional port, such as 192.0.2.53:53")
	}
	if number, err := strconv.ParseUint(port, 10, 16); err != nil || number == 0 {
		return "", errors.New("its port must be a number from 1 to 65535")
	}
	return net.JoinHostPort(host, port), nil
}

// isHostName accepts upper case and a final dot, as zone files do.
func isHostName(name string) bool {
	name = strings.ToLower(strings.TrimSuffix(name, "."))
	for label := range strings.SplitSeq(name, ".") {
		if !isLabel(label) {
			return false
		}
	}
	return len(name) <= maxNameLength
}
