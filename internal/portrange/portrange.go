// Package portrange reads the ports of an allow list.
package portrange

import (
	"strconv"
	"strings"
)

// Parse reads a port, or two joined by a hyphen, such as 1024-9999. Both ends are in the range.
func Parse(text string) (low, high int32, ok bool) {
	first, last, isRange := strings.Cut(text, "-")
	if !isRange {
		last = first
	}
	from, fromErr := strconv.ParseUint(strings.TrimSpace(first), 10, 16)
	to, toErr := strconv.ParseUint(strings.TrimSpace(last), 10, 16)
	return int32(from), int32(to), fromErr == nil && toErr == nil && 0 < from && from <= to
}
