//go:build e2e && benchmark

package benchmark_test

import (
	"fmt"
	"io"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// killedAgent measures the time from the death of an agent on a stream until HAProxy stops sending to its
// peer. The backend itself goes on answering: were it dead, HAProxy's retries would hide that it still gets
// traffic.
func killedAgent(t *testing.T) figures {
	const kills, phases = 8, 4
	server, measured := startWithHAProxy(t), figures{}
	url := "http://" + listen(t, server)
	startAgent := func(name string) (*framework.Process, <-chan struct{}, error) {
		address, sent := relay(t, framework.HostPort(server.Address, server.Port))
		before := server.Streams(t)
		agent := framework.StartBackend(t, name, framework.Loopback).StartAgent(t, "web", []*framework.Server{server},
			"--server=https://"+address, "--lease-duration="+shortLease.String())
		if err := awaitAnswers(url, name, 1); err != nil {
			return nil, nil, err
		}
		// By then a stream is open, and carries only renewals.
		time.Sleep(shortLease)
		if server.Streams(t) <= before {
			return nil, nil, fmt.Errorf("the agent of %s is not on a stream", name)
		}
		return agent, sent, nil
	}
	timeKill := func(i int) (time.Duration, error) {
		agent, sent, err := startAgent(fmt.Sprint("victim-", i))
		if err != nil {
			return 0, err
		}
		// The worst moment is just after a renewal, which is the first phase.
		select {
		case <-sent:
		case <-time.After(shortLease):
			return 0, fmt.Errorf("%s does not renew", agent.Name)
		}
		time.Sleep(shortLease / 3 * time.Duration(i%phases) / phases)
		killed := time.Now()
		agent.Kill(t)
		err = awaitAnswers(url, "steady", answersThatProveOut)
		return time.Since(killed), err
	}

	_, _, err := startAgent("steady")
	var delays []float64
	for i := 0; i < kills && err == nil; i++ {
		var delay time.Duration
		delay, err = timeKill(i)
		delays = append(delays, milliseconds(delay))
	}
	if err != nil {
		measured.discard(err, "killed-agent")
		return measured
	}
	return figures{"killed-agent": slices.Max(delays), "killed-agent/best": slices.Min(delays)}
}

// relay passes connections on to target. Whoever waits on sent is woken when a client has sent something.
func relay(t *testing.T, target string) (address string, sent <-chan struct{}) {
	listener, err := net.Listen("tcp", framework.HostPort(framework.Loopback, 0))
	framework.Must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	signal := make(signalWriter)
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer client.Close()
				server, err := net.Dial("tcp", target)
				if err != nil {
					return
				}
				defer server.Close()
				go func() {
					defer client.Close()
					_, _ = io.Copy(client, server)
				}()
				_, _ = io.Copy(io.MultiWriter(server, signal), client)
			}()
		}
	}()
	return listener.Addr().String(), signal
}

// signalWriter discards what is written, and wakes a receiver if one is waiting.
type signalWriter chan struct{}

func (w signalWriter) Write(data []byte) (int, error) {
	select {
	case w <- struct{}{}:
	default:
	}
	return len(data), nil
}
