// Package bom removes the byte order mark that some editors put before UTF-8 text.
package bom

import "bytes"

// Trim returns text without a leading byte order mark.
func Trim(text []byte) []byte {
	return bytes.TrimPrefix(text, []byte("\ufeff"))
}
