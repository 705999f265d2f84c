package haproxy

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// grpcServing is the health service's answer SERVING, behind gRPC's length prefix.
var grpcServing = []byte{0, 0, 0, 0, 2, 0x08, 1}

// addGRPC spells the health call out in bytes. HAProxy has no gRPC check, and the
// body of its HTTP check cannot contain the zero bytes that the call needs.
func (c *healthCheck) addGRPC(service string) error {
	if len(service) > maxServiceLength {
		return provider.Unsupported("spec.healthCheck.grpc.service: must have at most %d characters", maxServiceLength)
	}
	request, err := grpcHealthRequest(service)
	if err != nil {
		return err
	}
	c.wanted = "gRPC status SERVING"
	c.lines = append(c.lines,
		"option tcp-check",
		fmt.Sprintf("tcp-check send-binary %x", request),
		fmt.Sprintf("tcp-check expect binary %x", grpcServing))
	return nil
}

// grpcHealthRequest returns all that a client sends on a new HTTP/2 connection to make the call.
func grpcHealthRequest(service string) ([]byte, error) {
	var headers bytes.Buffer
	encoder := hpack.NewEncoder(&headers)
	for _, header := range []hpack.HeaderField{
		{Name: ":method", Value: "POST"},
		{Name: ":scheme", Value: "http"},
		{Name: ":path", Value: "/grpc.health.v1.Health/Check"},
		{Name: ":authority", Value: "localhost"},
		{Name: "content-type", Value: "application/grpc"},
		{Name: "te", Value: "trailers"},
	} {
		if err := encoder.WriteField(header); err != nil {
			return nil, err
		}
	}
	// The request has one field: number 1, a string.
	message := append(binary.AppendUvarint([]byte{0x0a}, uint64(len(service))), service...)
	body := append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(message))), message...)

	wire := bytes.NewBufferString(http2.ClientPreface)
	framer := http2.NewFramer(wire, nil)
	err := errors.Join(
		framer.WriteSettings(),
		framer.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: headers.Bytes(), EndHeaders: true}),
		framer.WriteData(1, true, body),
	)
	return wire.Bytes(), err
}
