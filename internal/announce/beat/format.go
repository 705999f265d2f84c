package beat

// A heartbeat is one UDP datagram. Numbers are big-endian.
//
//	1 byte        the format's version, 1
//	1 + n bytes   the length of the sender's name, and the name
//	49 bytes      fixedPart
//	for each address:
//	  1 byte      its length, 4 or 16
//	  1 byte      the claim
//	  4 or 16     the address
//	32 bytes      HMAC-SHA256 of all before, under the key of the two hosts

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"net/netip"

	"github.com/peer-apiserver/peer-apiserver/internal/announce/rule"
)

const formatVersion = 1

const (
	flagDrained = 1 << iota
	flagUpdating
	flagExiting
)

var errMalformed = errors.New("malformed heartbeat")

// mark identifies a heartbeat.
type mark struct {
	// Session is random, and new in each process.
	Session uint64
	// Clock is in nanoseconds since the session began, and grows with each heartbeat.
	Clock int64
}

type fixedPart struct {
	Mark mark
	// Echo is the Mark of a heartbeat that the sender has had from the receiver.
	Echo    mark
	Flags   uint8
	Version rule.Version
}

type message struct {
	sender     string
	mark, echo mark
	status     rule.Status
}

func (m *message) seal(key []byte) []byte {
	fixed := fixedPart{Mark: m.mark, Echo: m.echo, Version: m.status.Version}
	if m.status.Drained {
		fixed.Flags |= flagDrained
	}
	if m.status.Updating {
		fixed.Flags |= flagUpdating
	}
	if m.status.Exiting {
		fixed.Flags |= flagExiting
	}
	packet := append([]byte{formatVersion, byte(len(m.sender))}, m.sender...)
	packet, _ = binary.Append(packet, binary.BigEndian, &fixed) // It has a fixed size.
	for ip, claim := range m.status.Claims {
		packet = append(append(packet, byte(ip.BitLen()/8), byte(claim)), ip.AsSlice()...)
	}
	return append(packet, sign(key, packet)...)
}

func sign(key, content []byte) []byte {
	mac := hmac.New(sha256.New, key)
	mac.Write(content)
	return mac.Sum(nil)
}

// unseal reads no further than the sender's name until the packet has proved authentic. keyOf returns nil for an unknown sender.
func unseal(packet []byte, keyOf func(sender string) []byte) (m message, err error) {
	if len(packet) < 2 || packet[0] != formatVersion || len(packet) < 2+int(packet[1])+sha256.Size {
		return m, errMalformed
	}
	signed, signature := packet[:len(packet)-sha256.Size], packet[len(packet)-sha256.Size:]
	m.sender = string(signed[2:][:packet[1]])
	if key := keyOf(m.sender); key == nil || !hmac.Equal(signature, sign(key, signed)) {
		return m, errors.New("heartbeat from an unknown host, or with another key")
	}
	rest := signed[2+len(m.sender):]
	var fixed fixedPart
	n, err := binary.Decode(rest, binary.BigEndian, &fixed)
	if err != nil {
		return m, errMalformed
	}
	m.mark, m.echo = fixed.Mark, fixed.Echo
	m.status = rule.Status{
		Drained: fixed.Flags&flagDrained != 0, Updating: fixed.Flags&flagUpdating != 0, Exiting: fixed.Flags&flagExiting != 0,
		Version: fixed.Version, Claims: map[netip.Addr]rule.Claim{},
	}
	for rest = rest[n:]; len(rest) > 0; rest = rest[2+int(rest[0]):] {
		if len(rest) < 2+int(rest[0]) {
			return m, errMalformed
		}
		ip, ok := netip.AddrFromSlice(rest[2:][:rest[0]])
		if !ok || rule.Claim(rest[1]) > rule.Holding {
			return m, errMalformed
		}
		m.status.Claims[ip] = rule.Claim(rest[1])
	}
	return m, nil
}
