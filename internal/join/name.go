package join

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// DefaultName is the hostname, made valid for the role.
func DefaultName(role v1alpha1.CredentialRole) (string, error) {
	hostname, err := os.Hostname()
	if err != nil {
		return "", fmt.Errorf("--name is needed, since the hostname is unknown: %w", err)
	}
	if name := nameFromHostname(hostname, role); name != "" {
		return name, nil
	}
	return "", errors.New("--name is needed, since the hostname has no letter or digit")
}

var notInLabel = regexp.MustCompile(`[^a-z0-9-]+`)

// nameFromHostname returns a DNS subdomain for a peer, and one DNS label for other roles. It is empty
// if nothing of the hostname can be used.
func nameFromHostname(hostname string, role v1alpha1.CredentialRole) string {
	var labels []string
	for label := range strings.SplitSeq(strings.ToLower(hostname), ".") {
		if label = strings.Trim(notInLabel.ReplaceAllString(label, "-"), "-"); label != "" {
			labels = append(labels, label)
		}
	}
	name, limit := strings.Join(labels, "."), validation.DNS1123SubdomainMaxLength
	if role != v1alpha1.CredentialRolePeer {
		name, _, _ = strings.Cut(name, ".")
		limit = validation.DNS1123LabelMaxLength
	}
	return strings.TrimRight(name[:min(len(name), limit)], ".-")
}
