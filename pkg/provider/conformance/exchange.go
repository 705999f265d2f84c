package conformance

// This file has the rules of Config.SendExpect.

import (
	"encoding/hex"
	"io"
	"strings"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// maxReplyBytes is how much of a reply a check searches.
const maxReplyBytes = 4 << 10

// replyingBackend answers a check that begins with request by sending reply, and hangs up on any other.
// The channel is closed once it has heard the request.
func (f *fixture) replyingBackend(name, request, reply string) (provider.Backend, <-chan struct{}) {
	listener, heard := f.listen("127.0.0.1:0"), make(chan struct{})
	hear := sync.OnceFunc(func() { close(heard) })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				got := make([]byte, len(request))
				if _, err := io.ReadFull(conn, got); err == nil && string(got) == request {
					hear()
					_, _ = io.WriteString(conn, reply)
				}
			}()
		}
	}()
	return withHealthListener(f.backend(name), listener), heard
}

func (f *fixture) ensureExchange(action v1alpha1.TCPSocketAction, backends ...provider.Backend) provider.Request {
	f.Helper()
	action.Port = new(intstr.FromString(healthPortName))
	request := f.request(backends...)
	request.Spec.HealthCheck = &v1alpha1.Probe{TCPSocket: &action, PeriodSeconds: 1, TimeoutSeconds: 10, FailureThreshold: 1}
	f.ensure(request)
	return request
}

func sendExpect(f *fixture) {
	// Each of these characters means something in a configuration file, a format or a pattern.
	const text, binary, expected = "say \"$HOME\" 'it' #1 \\x41 %[src] é\r\n", "\x00\xff\x80\n\x00", "role: \"a.b\" #$1\\\r\n"
	for _, test := range []struct {
		action  v1alpha1.TCPSocketAction
		request string
	}{
		{v1alpha1.TCPSocketAction{Send: text, Expect: expected}, text},
		{v1alpha1.TCPSocketAction{SendHex: hex.EncodeToString([]byte(binary)), Expect: expected}, binary},
		{v1alpha1.TCPSocketAction{Expect: expected}, ""},
	} {
		// The padding is binary, as the greeting of MariaDB is.
		padding := strings.Repeat("\x00", maxReplyBytes-len(expected))
		var backends []provider.Backend
		for _, b := range []struct{ name, reply string }{
			{"at-the-limit", padding + expected},
			{"beyond-the-limit", padding + "\x00" + expected},
			{"exact", expected},
			{"mute", ""},
			{"similar", strings.ReplaceAll(expected, ".", "x")},
			{"within", "+OK " + expected + "more"},
		} {
			backend, _ := f.replyingBackend(b.name, test.request, b.reply)
			backends = append(backends, backend)
		}
		f.expectTargets(f.ensureExchange(test.action, backends...), "at-the-limit", "exact", "within")
	}
}

func sendAlone(f *fixture) {
	backend, heard := f.replyingBackend("a", "PING\r\n", "")
	f.expectTargets(f.ensureExchange(v1alpha1.TCPSocketAction{Send: "PING\r\n"}, backend), "a")
	select {
	case <-heard:
	case <-time.After(waitTimeout):
		f.Fatalf("after %s, the backend has not heard what the check sends", waitTimeout)
	}
}
