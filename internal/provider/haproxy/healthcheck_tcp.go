package haproxy

import (
	"encoding/hex"
	"fmt"
	"strings"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// These are the API's limits.
const (
	maxExchangeBytes = 1 << 10
	maxReplyBytes    = 4 << 10
)

// addExchange adds what a TCP check sends and expects. The user's bytes appear only as hexadecimal digits.
func (c *healthCheck) addExchange(action *v1alpha1.TCPSocketAction) error {
	if action.Send != "" && action.SendHex != "" {
		return provider.Unsupported("spec.healthCheck.tcpSocket: set only one of send and sendHex")
	}
	send, err := hex.DecodeString(action.SendHex)
	if err != nil {
		return provider.Unsupported("spec.healthCheck.tcpSocket.sendHex: %v", err)
	}
	send = append(send, action.Send...)
	if max(len(send), len(action.Expect)) > maxExchangeBytes {
		return provider.Unsupported("spec.healthCheck.tcpSocket: send, sendHex and expect take at most %d bytes", maxExchangeBytes)
	}
	if len(send) == 0 && action.Expect == "" {
		return nil
	}
	c.lines = append(c.lines, politeCheck...)
	if len(send) > 0 {
		c.lines = append(c.lines, fmt.Sprintf("tcp-check send-binary %x", send))
	}
	if action.Expect == "" {
		return nil
	}
	// HAProxy's own search for a string would go through its whole buffer of 16 KiB.
	var found strings.Builder
	fmt.Fprintf(&found, "(?s)^.{0,%d}", maxReplyBytes-len(action.Expect))
	for _, b := range []byte(action.Expect) {
		fmt.Fprintf(&found, `\x%02x`, b)
	}
	c.wanted = fmt.Sprintf("reply with %q", action.Expect)
	c.lines = append(c.lines,
		// The first rule waits until the outcome is certain, and the second tells which it is.
		"tcp-check expect rstring "+escapePattern(fmt.Sprintf("%s|^.{%d}", &found, maxReplyBytes)),
		"tcp-check expect min-recv 1 rstring "+escapePattern(found.String()))
	return nil
}
