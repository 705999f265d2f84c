package cli

import (
	"fmt"
	"strings"
)

// ParseLabels reads the KEY=VALUE pairs of --labels. It refuses two values for one key. The caller
// must validate the keys and values.
func ParseLabels(pairs []string) (map[string]string, error) {
	if len(pairs) == 0 {
		return nil, nil
	}
	labels := map[string]string{}
	for _, pair := range pairs {
		key, value, found := strings.Cut(pair, "=")
		if !found {
			return nil, fmt.Errorf("%q is not KEY=VALUE", pair)
		}
		key, value = strings.TrimSpace(key), strings.TrimSpace(value)
		if earlier, repeated := labels[key]; repeated && earlier != value {
			return nil, fmt.Errorf("%q is given two values", key)
		}
		labels[key] = value
	}
	return labels, nil
}
