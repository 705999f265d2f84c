//go:build e2e

package haproxy

import (
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"

	"github.com/pires/go-proxyproto"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestHAProxyCheckSendsAndExpects(t *testing.T) {
	t.Parallel()
	everyByte := make([]byte, 1024)
	for i := range everyByte {
		everyByte[i] = byte(i)
	}
	const syntax = "a b # \"c\" 'd' ${HOME} \\n %[src] ; <<\r\n"
	padding := strings.Repeat("\x00\n", 2047)
	l := startLocal(t)
	for name, test := range map[string]struct {
		action                v1alpha1.TCPSocketAction
		request, reply, fails string
		proxyProtocol         bool
	}{
		"text":            {action: v1alpha1.TCPSocketAction{Send: syntax, Expect: syntax}, request: syntax, reply: "+" + syntax},
		"every byte":      {action: v1alpha1.TCPSocketAction{SendHex: hex.EncodeToString(everyByte), Expect: string(everyByte)}, request: string(everyByte), reply: string(everyByte)},
		"send alone":      {action: v1alpha1.TCPSocketAction{Send: "hi"}, request: "hi"},
		"a banner":        {action: v1alpha1.TCPSocketAction{Expect: "SSH-"}, reply: "SSH-2.0"},
		"PROXY":           {action: v1alpha1.TCPSocketAction{Send: "hi", Expect: "ok"}, request: "hi", reply: "ok", proxyProtocol: true},
		"PROXY, a banner": {action: v1alpha1.TCPSocketAction{Expect: "ok"}, reply: "ok", proxyProtocol: true},
		"at the limit":    {action: v1alpha1.TCPSocketAction{Expect: "ok"}, reply: padding + "ok"},
		"one byte beyond": {action: v1alpha1.TCPSocketAction{Expect: "ok"}, reply: padding + "xok", fails: `no reply with "ok"`},
		"not a pattern":   {action: v1alpha1.TCPSocketAction{Expect: ".*"}, reply: padding + padding, fails: `no reply with ".*"`},
		"another case":    {action: v1alpha1.TCPSocketAction{Expect: "ok"}, reply: "OK", fails: `no reply with "ok" within 2s`},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ended := make(chan error, 1)
			backend := serveBackend(t, "a", framework.Loopback, func(listener net.Listener) error {
				if test.proxyProtocol {
					listener = &proxyproto.Listener{
						Listener:   listener,
						ConnPolicy: func(proxyproto.ConnPolicyOptions) (proxyproto.Policy, error) { return proxyproto.REQUIRE, nil },
					}
				}
				// Another case's reload repeats the check.
				for {
					conn, err := listener.Accept()
					if err != nil {
						return err
					}
					select {
					case ended <- converse(conn, test.request, test.reply):
					default:
					}
				}
			})
			request, _ := newRequest()
			request.Spec.ProxyProtocol = &test.proxyProtocol
			request.Spec.HealthCheck = &v1alpha1.Probe{TCPSocket: &test.action, PeriodSeconds: never, TimeoutSeconds: 2}
			l.ensure(t, request, backend)
			if test.fails == "" {
				l.awaitVerdicts(t, request, "a Passing")
				framework.Must(t, <-ended)
			} else if got := l.awaitVerdicts(t, request, "a Failing")[0].Message; !strings.HasSuffix(got, ": "+test.fails) {
				t.Errorf("the message is %q, want %q", got, test.fails)
			}
		})
	}
}

// converse returns an error unless the client sends just the request, and then closes with no reset.
func converse(conn net.Conn, request, reply string) error {
	defer conn.Close()
	got := make([]byte, len(request))
	_, readErr := io.ReadFull(conn, got)
	_, writeErr := io.WriteString(conn, reply)
	rest, closeErr := io.ReadAll(conn)
	if got = append(got, rest...); string(got) != request {
		return fmt.Errorf("the check sent %q, want %q", got, request)
	}
	return errors.Join(readErr, writeErr, closeErr)
}
