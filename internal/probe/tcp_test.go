package probe

import (
	"bytes"
	"errors"
	"io"
	"net"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func exchanging(t *testing.T, action v1alpha1.TCPSocketAction, handle func(net.Conn)) *Prober {
	target := serve(t, handle)
	target.AllowSendExpect = true
	return patient(t, v1alpha1.Probe{TCPSocket: &action}, target)
}

func TestSendAndExpect(t *testing.T) {
	padding := strings.Repeat("x", maxReplyBytes-len("ok"))
	for name, test := range map[string]struct {
		action                v1alpha1.TCPSocketAction
		request, reply, fails string
	}{
		"text":            {action: v1alpha1.TCPSocketAction{Send: "ROLE\r\n", Expect: "master"}, request: "ROLE\r\n", reply: "*3 master 0"},
		"hex":             {action: v1alpha1.TCPSocketAction{SendHex: "00fF0a", Expect: "ok"}, request: "\x00\xff\n", reply: "\x00ok"},
		"send alone":      {action: v1alpha1.TCPSocketAction{Send: `$a \x00`}, request: `$a \x00`},
		"a banner":        {action: v1alpha1.TCPSocketAction{Expect: "SSH-"}, reply: "SSH-2.0"},
		"another reply":   {action: v1alpha1.TCPSocketAction{Expect: "master"}, reply: secret, fails: `the reply does not contain "master"`},
		"not a pattern":   {action: v1alpha1.TCPSocketAction{Expect: ".*"}, reply: secret, fails: "does not contain"},
		"no reply":        {action: v1alpha1.TCPSocketAction{Expect: "ok"}, fails: "no reply: the connection was closed"},
		"at the limit":    {action: v1alpha1.TCPSocketAction{Expect: "ok"}, reply: padding + "ok"},
		"one byte beyond": {action: v1alpha1.TCPSocketAction{Expect: "ok"}, reply: padding + "xok", fails: "in its first 4096 bytes"},
	} {
		t.Run(name, func(t *testing.T) {
			heard := make(chan string, 1)
			p := exchanging(t, test.action, func(conn net.Conn) {
				request := make([]byte, len(test.request))
				_, _ = io.ReadFull(conn, request)
				_, _ = io.WriteString(conn, test.reply)
				_ = conn.(*net.TCPConn).CloseWrite()
				rest, _ := io.ReadAll(conn)
				heard <- string(request) + string(rest)
			})
			result := v1alpha1.ProbeSuccess
			if test.fails != "" {
				result = v1alpha1.ProbeFailure
			}
			expect(t, p, result, test.fails)
			if got := <-heard; got != test.request {
				t.Errorf("the server heard %q, want %q", got, test.request)
			}
		})
	}
}

func TestAServerThatKeepsTheConnectionOpen(t *testing.T) {
	for reply, want := range map[string]v1alpha1.ProbeStatus{
		"role:master": {Result: v1alpha1.ProbeSuccess},
		"role:slave":  {Result: v1alpha1.ProbeFailure, Message: `the reply does not contain "role:master"`},
		"":            {Result: v1alpha1.ProbeUnreachable, Message: "no answer within"},
	} {
		t.Run(reply, func(t *testing.T) {
			t.Parallel()
			p := exchanging(t, v1alpha1.TCPSocketAction{Expect: "role:master"}, func(conn net.Conn) {
				_, _ = io.WriteString(conn, reply)
				<-t.Context().Done()
			})
			p.timeout = 2 * time.Second
			expect(t, p, want.Result, want.Message)
		})
	}
}

// Like MariaDB, this server greets first, and has more to say after the expected text.
func TestTheServerMayFinishWithoutAReset(t *testing.T) {
	for _, text := range []string{"", "hello"} {
		ended := make(chan error, 1)
		p := exchanging(t, v1alpha1.TCPSocketAction{Send: "login, quit", Expect: text}, func(conn net.Conn) {
			_, greetErr := io.WriteString(conn, "hello"+strings.Repeat(".", 2*maxReplyBytes))
			_, readErr := io.ReadAll(conn)
			_, answerErr := io.WriteString(conn, "welcome")
			_, byeErr := io.WriteString(conn, "bye")
			ended <- errors.Join(greetErr, readErr, answerErr, byeErr)
		})
		expect(t, p, v1alpha1.ProbeSuccess, "")
		if err := <-ended; err != nil {
			t.Errorf("with expect %q, the server saw: %v", text, err)
		}
	}
}

func TestExchangesThatAreRefused(t *testing.T) {
	for _, test := range []struct {
		action  v1alpha1.TCPSocketAction
		allowed bool
		want    string
	}{
		{v1alpha1.TCPSocketAction{Send: "a"}, false, "only in a binding's healthCheck"},
		{v1alpha1.TCPSocketAction{SendHex: "00"}, false, "only in a binding's healthCheck"},
		{v1alpha1.TCPSocketAction{Expect: "a"}, false, "only in a binding's healthCheck"},
		{v1alpha1.TCPSocketAction{SendHex: "0"}, true, "tcpSocket.sendHex"},
		{v1alpha1.TCPSocketAction{Send: "a", SendHex: "00"}, true, "both"},
	} {
		target := targetOf(listen(t))
		target.AllowSendExpect = test.allowed
		if _, err := New(&v1alpha1.Probe{TCPSocket: &test.action}, target); err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("New(%+v) = %v, want %q", test.action, err, test.want)
		}
	}
}

func FuzzFindInReply(f *testing.F) {
	f.Add([]byte("aab"), []byte("ab"), uint16(0))
	f.Add([]byte("ok"), []byte("ok"), uint16(maxReplyBytes-1))
	f.Fuzz(func(t *testing.T, reply, text []byte, padding uint16) {
		reply = append(make([]byte, padding%(maxReplyBytes+1)), reply...)
		want := bytes.Contains(reply[:min(len(reply), maxReplyBytes)], text)
		for _, split := range []func(io.Reader) io.Reader{iotest.OneByteReader, iotest.HalfReader, iotest.DataErrReader} {
			if err := findInReply(split(bytes.NewReader(reply)), text); (err == nil) != want {
				t.Errorf("got %v, and the text is there: %t", err, want)
			}
		}
	})
}
