package config

import (
	"encoding/json"
	"fmt"
)

// readValuelessLimits makes an empty list of each list under allow whose key has no value, as
// when all its entries are commented out. Decoding alone would leave it nil, which allows everything.
func (c *Configuration) readValuelessLimits(document []byte) error {
	var written struct {
		Providers []struct {
			Allow struct{ Namespaces, Ports, Addresses, Parameters, NodeSelector json.RawMessage }
		}
	}
	if err := json.Unmarshal(document, &written); err != nil {
		return err
	}
	// The lengths differ only in a file that has already failed for a key in the wrong case.
	for i := range min(len(written.Providers), len(c.Providers)) {
		raw, allow := written.Providers[i].Allow, &c.Providers[i].Allow
		valueless := func(key string, value json.RawMessage, meaning string) bool {
			if string(value) != "null" {
				return false
			}
			c.Doubts = append(c.Doubts, fmt.Errorf("providers[%d].allow.%s has no value, and is read as %s", i, key, meaning))
			return true
		}
		const emptyList = "an empty list, which allows nothing; write [] if you mean that, or remove the key to allow everything"
		if valueless("namespaces", raw.Namespaces, emptyList) {
			allow.Namespaces = []string{}
		}
		if valueless("ports", raw.Ports, emptyList) {
			allow.Ports = []PortRange{}
		}
		if valueless("addresses", raw.Addresses, emptyList) {
			allow.Addresses = []string{}
		}
		if valueless("parameters", raw.Parameters, emptyList) {
			allow.Parameters = []string{}
		}
		valueless("nodeSelector", raw.NodeSelector, "true, which allows spec.nodeSelector; write true if you mean that, or false to forbid it")
	}
	return nil
}
