//go:build e2e

package main

import (
	"encoding/binary"
	"io"

	"github.com/peer-apiserver/peer-apiserver/internal/leasestream"
	"github.com/peer-apiserver/peer-apiserver/test/benchmark/fleet"
)

// These are parts of a WebSocket frame's header, from RFC 6455.
const (
	finalBit   = 0x80
	controlBit = 0x08
	length16   = 126
)

// observedStream listens in on the server's messages, because pkg/heartbeat does not tell its caller
// of acknowledgements.
type observedStream struct {
	io.ReadWriteCloser
	observer *fleet.Observer
	// frames and message hold what has arrived of the next frame and of the next message.
	frames, message []byte
}

func (s *observedStream) Write(data []byte) (int, error) {
	if s.observer.Killed() {
		return 0, errKilled
	}
	return s.ReadWriteCloser.Write(data)
}

func (s *observedStream) Read(data []byte) (int, error) {
	n, err := s.ReadWriteCloser.Read(data)
	s.frames = append(s.frames, data[:n]...)
	for s.takeFrame() {
	}
	return n, err
}

// takeFrame returns false if no whole frame is left. A server's frames have no mask, and a lease
// stream's lengths fit in 16 bits.
func (s *observedStream) takeFrame() bool {
	if len(s.frames) < 2 {
		return false
	}
	flags, start, length := s.frames[0], 2, int(s.frames[1])
	if length == length16 && len(s.frames) >= 4 {
		start, length = 4, int(binary.BigEndian.Uint16(s.frames[2:]))
	}
	if len(s.frames) < start+length {
		return false
	}
	if flags&controlBit == 0 {
		s.message = append(s.message, s.frames[start:start+length]...)
		if flags&finalBit != 0 {
			s.takeMessage()
		}
	}
	s.frames = append(s.frames[:0], s.frames[start+length:]...)
	return true
}

func (s *observedStream) takeMessage() {
	if len(s.message) <= 1 { // No text answer is that short.
		s.observer.Acknowledged(true)
	} else if answer, err := leasestream.DecodeAnswer(s.message); err == nil && answer.Lease != nil {
		s.observer.Acknowledged(true)
	}
	s.message = nil
}
