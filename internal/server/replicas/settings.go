package replicas

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/peer-apiserver/peer-apiserver/internal/apilevel"
	"github.com/peer-apiserver/peer-apiserver/internal/pki"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// settingsAnnotation has a replica's fingerprint, on its PeerEndpoint. It travels through etcd, since
// replicas whose CAs differ cannot call each other.
const settingsAnnotation = v1alpha1.GroupName + "/settings"

// settingsLevel is the first API level that writes it. An earlier release keeps its successor's.
const settingsLevel apilevel.Level = 2

// fingerprint has a short hash of each setting that all replicas should share.
func fingerprint(config *options.Config, cas pki.Set) labels.Set {
	hash := func(parts ...string) string {
		return fmt.Sprintf("%.6x", sha256.Sum256([]byte(strings.Join(parts, "\n"))))
	}
	// The decoded file, so that comments and layout do not count. The default provider has the machine's own address.
	var providers []byte
	if config.ProviderConfig != "" {
		providers, _ = json.Marshal(config.ProviderConfigs) // It was decoded from JSON.
	}
	settings := labels.Set{
		"provider-config":    hash(string(providers), config.CloudProvider),
		"allowed-peer-cidrs": hash(slices.Sorted(slices.Values(config.AllowedPeerCIDRs))...),
		"join-urls":          hash(slices.Sorted(slices.Values(config.JoinURLs))...),
	}
	for role, ca := range cas {
		settings[string(role)+"-ca"] = hash(ca.KeyHash())
	}
	return settings
}

// differences returns, by the name of its PeerEndpoint, the settings in which each running replica
// differs from the most common value. In a tie no value is that, so all differ.
func differences(records []v1alpha1.PeerEndpoint) map[string][]string {
	// holders has the replicas by setting and value.
	holders := map[string]map[string][]string{}
	for _, record := range records {
		settings, err := labels.ConvertSelectorToLabelsMap(record.Annotations[settingsAnnotation])
		if err != nil || !HoldsLease(record) || apilevel.Of(record.Annotations, record.Status.Lease.Holder) < settingsLevel {
			continue
		}
		for setting, value := range settings {
			if holders[setting] == nil {
				holders[setting] = map[string][]string{}
			}
			holders[setting][value] = append(holders[setting][value], record.Name)
		}
	}
	differing := map[string][]string{}
	for _, setting := range slices.Sorted(maps.Keys(holders)) {
		groups := slices.SortedFunc(maps.Values(holders[setting]), func(a, b []string) int { return len(b) - len(a) })
		if len(groups) == 1 || len(groups[0]) > len(groups[1]) {
			groups = groups[1:]
		}
		for _, name := range slices.Concat(groups...) {
			differing[name] = append(differing[name], setting)
		}
	}
	return differing
}
