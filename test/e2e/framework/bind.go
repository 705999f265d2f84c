//go:build e2e

package framework

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/miekg/dns"
)

// Zone is the zone that a BIND serves.
const Zone = "example.test"

// BINDOptions describes a BIND. The zero value serves a nearly empty Zone on a free port of loopback.
type BINDOptions struct {
	Port int
	// Records are further lines of the zone file, with names relative to Zone.
	Records string
	// ChildZones are further zones that it serves, relative to Zone.
	ChildZones []string
	// Signed has it answer from a signed copy of Zone, which lags behind the one that it updates.
	Signed bool
}

// BIND is a running named that is the primary of Zone. It contacts no other server.
type BIND struct {
	*Process
	Port int
	// KeyFile has the key "peers", which may update A, AAAA, SRV and TXT records and may not transfer the zone.
	KeyFile string
	// ReaderKeyFile has the key "reader", which the server knows but grants nothing.
	ReaderKeyFile string

	adminKeyFile string
}

// NewTSIGKey returns the path of a file that tsig-keygen has written.
func NewTSIGKey(t testing.TB, name, algorithm string) string {
	t.Helper()
	text, err := Run(Command{Path: Tool(t, "tsig-keygen", ""), Args: []string{"-a", algorithm, name}}, "")
	Must(t, err)
	return WriteFile(t, "tsig.key", text)
}

// StartBIND starts named and waits until it answers for Zone.
func StartBIND(t testing.TB, options BINDOptions) *BIND {
	t.Helper()
	b := &BIND{
		Port:    cmp.Or(options.Port, FreePort()),
		KeyFile: NewTSIGKey(t, "peers", "hmac-sha256"), ReaderKeyFile: NewTSIGKey(t, "reader", "hmac-sha256"), adminKeyFile: NewTSIGKey(t, "admin", "hmac-sha256"),
	}
	const emptyZone = "$TTL 60\n@ SOA ns hostmaster 1 60 60 600 5\n@ NS ns\nns A " + Loopback + "\n"
	dir := TempDir(t)
	Must(t, os.WriteFile(filepath.Join(dir, "zone"), []byte(emptyZone+options.Records+"\n"), 0o600))
	var signing string
	if options.Signed {
		signing = "dnssec-policy default; inline-signing yes;"
	}
	config := fmt.Sprintf(`
include %q; include %q; include %q;
options {
	directory %q; pid-file none; session-keyfile none;
	listen-on port %d { %s; }; listen-on-v6 { none; };
	recursion no; dnssec-validation no; notify no;
};
controls {};
zone %q {
	type primary; file "zone"; %s
	allow-transfer { key admin; };
	update-policy { grant peers zonesub A AAAA SRV TXT; grant admin zonesub ANY; };
};
`, b.KeyFile, b.ReaderKeyFile, b.adminKeyFile, dir, b.Port, Loopback, Zone, signing)
	for _, child := range options.ChildZones {
		config += fmt.Sprintf("zone %q { type primary; file %q; };\n", child+"."+Zone, WriteFile(t, "zone", emptyZone))
	}
	b.Process = Start(t, Command{Path: Tool(t, "named", ""), Args: []string{"-g", "-n", "2", "-c", WriteFile(t, "named.conf", config)}})
	b.WaitReady(t)
	return b
}

// WaitReady waits until the server has loaded its zones. Call it after a restart.
func (b *BIND) WaitReady(t testing.TB) {
	t.Helper()
	b.Await(t, "named to load its zones", func() error {
		if strings.Count(b.Log(), " running\n") < len(b.groups) {
			return fmt.Errorf("its log is:\n%s", b.Log())
		}
		return b.Answers(t.Context(), "ns", dns.TypeA, Loopback)
	})
}

// Address is where the server listens, as HOST:PORT.
func (b *BIND) Address() string { return HostPort(Loopback, b.Port) }

// DNSProvider returns a ProviderConfig with one provider, named dns, that updates Zone at a server.
func DNSProvider(server, keyFile string, ttlSeconds int) string {
	return fmt.Sprintf("providers:\n- {name: dns, dns: {server: %q, zone: %s, tsigKeyFile: %q, ttlSeconds: %d}}\n", server, Zone, keyFile, ttlSeconds)
}

// Lookup returns the sorted data of the records at a name, which is relative to Zone.
func (b *BIND) Lookup(ctx context.Context, name string, rrtype uint16) ([]string, error) {
	client := dns.Client{Net: "tcp", Timeout: requestTimeout}
	reply, _, err := client.ExchangeContext(ctx, new(dns.Msg).SetQuestion(name+"."+Zone+".", rrtype), b.Address())
	if err != nil {
		return nil, err
	}
	if reply.Rcode != dns.RcodeSuccess && reply.Rcode != dns.RcodeNameError {
		return nil, fmt.Errorf("the answer for %s is %s", name, dns.RcodeToString[reply.Rcode])
	}
	var data []string
	for _, record := range reply.Answer {
		data = append(data, strings.TrimPrefix(record.String(), record.Header().String()))
	}
	slices.Sort(data)
	return data, nil
}

// Answers returns nil if Lookup gives exactly this data, in any order.
func (b *BIND) Answers(ctx context.Context, name string, rrtype uint16, want ...string) error {
	got, err := b.Lookup(ctx, name, rrtype)
	if err == nil && !slices.Equal(got, slices.Sorted(slices.Values(want))) {
		return fmt.Errorf("%s %s is %q, want %q", name, dns.Type(rrtype), got, want)
	}
	return err
}

// Update runs nsupdate as the zone's administrator, on lines such as "add www.example.test 60 A 192.0.2.1".
func (b *BIND) Update(t testing.TB, lines ...string) {
	t.Helper()
	script := fmt.Sprintf("server %s %d\nzone %s\n%s\nsend\n", Loopback, b.Port, Zone, strings.Join(lines, "\n"))
	_, err := Run(Command{Path: Tool(t, "nsupdate", ""), Args: []string{"-v", "-k", b.adminKeyFile}}, script)
	Must(t, err)
}

// Transfer returns the zone's serial number and its other records, sorted and with single spaces, as dig gets them.
func (b *BIND) Transfer(t testing.TB) (serial uint32, records []string) {
	t.Helper()
	out, err := Run(Command{Path: Tool(t, "dig", ""), Args: []string{
		"-r", "-k", b.adminKeyFile, "-p", strconv.Itoa(b.Port), "@" + Loopback, "+noall", "+answer", Zone, "AXFR",
	}}, "")
	Must(t, err)
	for line := range strings.Lines(out) {
		record, err := dns.NewRR(line)
		Must(t, err)
		if soa, ok := record.(*dns.SOA); ok {
			serial = soa.Serial
		} else if record != nil {
			records = append(records, strings.Join(strings.Fields(line), " "))
		}
	}
	if serial == 0 {
		t.Fatalf("the transfer failed:\n%s", out)
	}
	slices.Sort(records)
	return serial, records
}
