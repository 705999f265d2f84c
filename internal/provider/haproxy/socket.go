package haproxy

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
)

// commandTimeout only matters if HAProxy is frozen. A command takes well under a millisecond.
const commandTimeout = 5 * time.Second

// errRefused marks a command that HAProxy heard and did not carry out.
var errRefused = errors.New("HAProxy refused")

// replyBuffers saves growing a new buffer for each reply, which has megabytes for a large balancer.
var replyBuffers = sync.Pool{New: func() any { return new(bytes.Buffer) }}

// socket is the path of a command socket.
type socket string

// ask sends one command and returns the reply.
func (s socket) ask(command string) (string, error) { return s.askWithin(commandTimeout, command) }

// askWithin sends commands in one line, and returns all their replies.
func (s socket) askWithin(timeout time.Duration, commands ...string) (string, error) {
	reply := replyBuffers.Get().(*bytes.Buffer)
	defer replyBuffers.Put(reply)
	reply.Reset()
	err := s.exchange(timeout, commands, func(conn io.Reader) error {
		_, err := reply.ReadFrom(conn)
		return err
	})
	return strings.TrimSpace(reply.String()), err
}

// exchange sends commands in one line, and has read take their replies.
func (s socket) exchange(timeout time.Duration, commands []string, read func(io.Reader) error) error {
	for _, command := range commands {
		// A last line of defence, since users' text is already escaped. These characters would start another command, or a payload.
		if !hostlb.Printable(command) || strings.ContainsAny(command, `;\<`) {
			return fmt.Errorf("%q is not a single command", command)
		}
	}
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: string(s)})
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.SetDeadline(time.Now().Add(timeout)); err != nil {
		return err
	}
	if _, err := io.WriteString(conn, strings.Join(commands, ";")+"\n"); err != nil {
		return err
	}
	// The master waits for more commands until it sees the end of them.
	_ = conn.CloseWrite()
	return read(conn)
}

// do sends a command whose success is silent, or is one of the given replies.
// The protocol has no status apart from the text.
func (s socket) do(command string, successes ...string) error {
	return s.doStep(step{command}, successes)
}

// run sends steps in order, until one fails.
func (s socket) run(steps []step) error {
	for _, commands := range steps {
		if err := s.doStep(commands, stepSuccesses); err != nil {
			return err
		}
	}
	return nil
}

func (s socket) doStep(commands step, successes []string) error {
	reply, err := s.askWithin(commandTimeout, commands...)
	if err != nil {
		return err
	}
	if reply != "" && !slices.ContainsFunc(successes, func(success string) bool { return strings.Contains(reply, success) }) {
		return fmt.Errorf("%w %q: %s", errRefused, strings.Join(commands, "; "), reply)
	}
	return nil
}
