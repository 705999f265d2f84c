// Package leasestream has the messages of a lease stream, which both of its ends use.
// docs/lease-streams.md is the specification.
//
// A stream is a WebSocket. A text message from the client is a heartbeat, and an empty binary message
// renews the last one. The server answers each message, in order: with a text message that is an
// Answer, or with a binary one that repeats the last Answer. That is empty, or has Skip as its one byte.
package leasestream

import (
	"encoding/json"
	"errors"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

const (
	// Subresource follows peerendpoints/NAME in a stream's path.
	Subresource = "stream"
	// Protocol is the WebSocket subprotocol, which the client must offer.
	Protocol = "v1.lease." + v1alpha1.GroupName
	// MaxMessageBytes leaves room for the longest holder and message with every byte escaped.
	MaxMessageBytes = 16 << 10
)

// Answer has either Lease or Error.
type Answer struct {
	// Lease is what a POST of the same heartbeat would return.
	Lease *v1alpha1.PeerLease `json:"lease,omitempty"`
	// OnlyReplica says that no other replica runs, so a new connection cannot reach a better one.
	OnlyReplica bool `json:"onlyReplica,omitempty"`
	// Error is a refusal. The server closes the stream after it, unless its code is 429 or 5xx.
	// One that ends the stream may come unasked.
	Error *metav1.Status `json:"error,omitempty"`

	// Skip is how many of its next renewals an overloaded replica asks the client to leave out.
	// The lease lasts that much longer. Only a binary answer has it.
	Skip uint8 `json:"-"`
}

// DecodeHeartbeat reads a client's text message. It ignores unknown fields, and validates nothing.
func DecodeHeartbeat(message []byte) (v1alpha1.PeerLeaseSpec, error) {
	beat := v1alpha1.PeerLeaseSpec{}
	if err := json.Unmarshal(message, &beat); err != nil {
		return beat, fmt.Errorf("a heartbeat must be a PeerLease's spec in JSON: %w", err)
	}
	if beat.State == "" {
		beat.State = v1alpha1.LeaseStateReady
	}
	return beat, nil
}

// DecodeAnswer reads a server's text message. It ignores unknown fields.
func DecodeAnswer(message []byte) (Answer, error) {
	var answer Answer
	if err := json.Unmarshal(message, &answer); err != nil {
		return answer, fmt.Errorf("the server's answer is not valid: %w", err)
	}
	if (answer.Lease == nil) == (answer.Error == nil) {
		return answer, errors.New("the server's answer must have either a lease or an error")
	}
	return answer, nil
}
