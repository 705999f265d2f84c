package overload

import (
	"bytes"
	"encoding/binary"
	"io"

	genericapiserver "k8s.io/apiserver/pkg/server"
)

const (
	recordHeaderBytes = 5
	handshakeRecord   = 0x16
	// maxHelloBytes bounds the memory of a waiting connection. A usual ClientHello has under 2 KiB.
	maxHelloBytes = 4 << 10
)

// lane is a kind of client. The lanes take turns, so that a storm in one does not keep the others out.
// A client can claim any lane, and gains no more than that lane's turns.
type lane int

const (
	// laneSilent has the connections whose ClientHello has not arrived. It gets no turn.
	laneSilent lane = iota
	laneLoopback
	// laneHTTP2 has kubectl, the kubelet's probes, the host cluster and other replicas.
	laneHTTP2
	// laneHTTP1 has the agents.
	laneHTTP1
	lanes
)

// readHello returns what it has read of a client's first TLS record. It leaves judging that to crypto/tls.
func readHello(conn io.Reader) ([]byte, error) {
	header := make([]byte, recordHeaderBytes)
	if _, err := io.ReadFull(conn, header); err != nil || header[0] != handshakeRecord {
		return header, err
	}
	hello := make([]byte, min(recordHeaderBytes+int(binary.BigEndian.Uint16(header[3:])), maxHelloBytes))
	_, err := io.ReadFull(conn, hello[copy(hello, header):])
	return hello, err
}

// laneOf looks for the server name and the list of protocols, which a ClientHello has in plain text.
func laneOf(hello []byte) lane {
	switch {
	case bytes.Contains(hello, []byte(genericapiserver.LoopbackClientServerNameOverride)):
		return laneLoopback
	case bytes.Contains(hello, []byte("\x02h2\x08http/1.1")):
		return laneHTTP2
	default:
		return laneHTTP1
	}
}
