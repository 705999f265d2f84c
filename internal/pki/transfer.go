package pki

import (
	"fmt"
	"maps"
	"os"
	"slices"
)

// Export returns the CAs that have files in dir, with their keys.
func Export(dir string) (map[Role]KeyPair, error) {
	pairs := map[Role]KeyPair{}
	for _, role := range slices.AppendSeq(slices.Clone(roles), maps.Keys(derivedFrom)) {
		if _, err := os.Stat(CertPath(dir, role)); err != nil && derivedFrom[role] != "" {
			continue
		}
		ca, err := Load(dir, role)
		if err != nil {
			return nil, err
		}
		pairs[role] = ca.KeyPair
	}
	return pairs, nil
}

// Import parses what Export returned. It leaves out the roles that only a later release knows.
func Import(pairs map[Role]KeyPair) (set Set, err error) {
	set = Set{}
	for _, role := range slices.AppendSeq(slices.Clone(roles), maps.Keys(derivedFrom)) {
		pair, given := pairs[role]
		if !given && derivedFrom[role] != "" {
			continue
		}
		if set[role], err = parseCA(pair); err != nil {
			return nil, fmt.Errorf("the %s CA: %w", role, err)
		}
	}
	return set, nil
}
