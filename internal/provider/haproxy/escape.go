package haproxy

import (
	"fmt"
	"strings"
)

// escapeName turns any text into a name that is plain in the configuration, in a
// runtime command and as a file name. Distinct texts give distinct names, and none
// contains a colon, which is reserved to separate the parts of longer names.
func escapeName(text string) string { return escape(text, ".-", "_%02x") }

// escapeWord turns text into one word of the configuration. HAProxy
// decodes \x after it has looked for quotes, comments, variables and spaces.
func escapeWord(text string) string { return escape(text, ".-_/=?&:,", `\x%02x`) }

// escapePattern is escapeWord for our own regular expressions, which it leaves easier to read.
func escapePattern(text string) string { return escape(text, ".-/?,[]()^*+", `\x%02x`) }

func escape(text, punctuation, format string) string {
	var out strings.Builder
	for _, c := range []byte(text) {
		if 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9' || strings.IndexByte(punctuation, c) >= 0 {
			out.WriteByte(c)
		} else {
			fmt.Fprintf(&out, format, c)
		}
	}
	return out.String()
}
