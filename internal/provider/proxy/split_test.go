package proxy

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/internal/statefile"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// onBothProtocols adds a UDP listener on the fixture's port.
func (f *fixture) onBothProtocols() {
	f.request.Spec.Listeners = []provider.Listener{
		{Name: "tcp", Port: f.address.Port(), Protocol: v1alpha1.ProtocolTCP}, {Name: "udp", Port: f.address.Port(), Protocol: v1alpha1.ProtocolUDP},
	}
}

// bilingual is a greeter that is also a mirror.
func bilingual(t *testing.T, name string) provider.Backend {
	backend := greeter(t, name)
	backend.Ports = append(backend.Ports, mirror(t, name).Ports...)
	backend.Ports[0].Name, backend.Ports[1].Name = "tcp", "udp"
	return backend
}

func isRefusal(err error) bool {
	_, ok := errors.AsType[*provider.RefusedError](err)
	return ok
}

// slowPlane runs a function during each Ensure, as if that waited for a reload.
type slowPlane struct {
	hostlb.EnginePlane
	meanwhile func()
}

func (p *slowPlane) Ensure(ctx context.Context, request provider.Request) (provider.Status, error) {
	p.meanwhile()
	return p.EnginePlane.Ensure(ctx, request)
}

func TestLosingARaceForAUDPPortUndoesTheTCPPart(t *testing.T) {
	for name, existed := range map[string]bool{"a new balancer": false, "an existing one": true} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			config := Config{BindAddress: f.address.Addr().String()}
			engine, err := startEngine(config, tcpTransport{newLimit(10)})
			must(t, err)
			tcp := &slowPlane{engine, func() {}}
			both, err := addUDP(tcp, config, 10)
			must(t, err)
			defer both.Close()
			if f.Provider = (&Provider{both}); existed {
				f.ensure(greeter(t, "a"))
			}

			tcp.meanwhile = func() {
				if rival, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(f.address)); err == nil {
					t.Cleanup(func() { _ = rival.Close() })
				}
			}
			f.onBothProtocols()
			f.request.Backends = []provider.Backend{bilingual(t, "b")}
			if _, err := f.Ensure(t.Context(), f.request); !isRefusal(err) {
				t.Fatalf("Ensure = %v, want a refusal", err)
			}
			if _, err := f.Get(t.Context(), f.request.Balancer); (err == nil) != existed {
				t.Fatalf("Get = %v", err)
			}
			if existed {
				if _, got := f.connect(); got != "a" {
					t.Errorf("after the refusal, TCP reaches %q", got)
				}
			}
		})
	}
}

func TestWhileOneProtocolCannotListenTheOtherFollowsItsBackends(t *testing.T) {
	for _, taken := range []string{"tcp", "udp"} {
		t.Run(taken, func(t *testing.T) {
			f, store := newFixture(t), &hostlb.Store{Dir: t.TempDir(), Files: &statefile.Tracker{}}
			f.open(10, store)
			f.onBothProtocols()
			f.request.Spec.Floating = []netip.Addr{f.address.Addr()}
			f.ensure(bilingual(t, "a"))
			must(t, f.Close())

			var squatter io.Closer
			var err error
			if taken == "tcp" {
				squatter, err = net.Listen(taken, f.address.String())
			} else {
				squatter, err = net.ListenPacket(taken, f.address.String())
			}
			must(t, err)
			f.open(10, store)
			if floating := f.Floating(); len(floating) > 0 {
				t.Errorf("the host would hold %v, which another could serve in full", floating)
			}
			f.request.Backends = []provider.Backend{bilingual(t, "b")}
			if _, err := f.Ensure(t.Context(), f.request); err == nil || isRefusal(err) || !strings.Contains(err.Error(), "in use") {
				t.Errorf("Ensure = %v, want a failure that is no refusal", err)
			}
			if taken == "tcp" {
				f.flowOf(f.dialUDP(f.address))
			} else {
				f.connect()
			}
			if got, err := f.Connected(t.Context(), f.request.Ref); len(got) != 1 || got[0] != "b" {
				t.Errorf("the traffic goes to %q, %v", got, err)
			}
			must(t, squatter.Close())
			eventually(t, "the address to be offered again", func() bool { return len(f.Floating()) == 1 })
		})
	}
}
