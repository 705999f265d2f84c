package haproxy

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/internal/cidr"
	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// defaultConnectSeconds bounds each attempt to reach a backend when no health check gives a timeout.
const defaultConnectSeconds = 5

// Paths are relative, so that the directory's own name never has to be quoted.
const preamble = `# Written by peer-apiserver's haproxy provider. Edits are overwritten.
global
    description %s
    default-path config
    master-worker no-exit-on-failure
    stats socket unix@` + runtimeSocket + ` mode 600 level admin
    server-state-file ` + healthFile + `
    max-spread-checks 1s
    fd-hard-limit 1048576

defaults
    mode tcp
    load-server-state-from-file global
    option tcpka
    retries 3
    option redispatch 1
`

// keepOldWorkers stops HAProxy 3.3 and later from ending a worker's connections after some
// number of reloads. It is kept out of the preamble, and so out of the
// fingerprint, so that an upgrade from a release without it causes no reload.
const keepOldWorkers = `
global
    mworker-max-reloads 2147483647
`

// A worker spreads its first checks over some time, and checks a server that is added later after
// that time. Such a server gets no connection until then, so the time is as short as the number of checks allows.
// This overrides the preamble's line, which stays for the sake of the fingerprint.
const (
	spreadChecks                     = "    max-spread-checks %dms\n"
	minSpreadMillis, maxSpreadMillis = 50, 1000
)

// Each result of a check that differs from the last is logged to a ring in HAProxy's memory, so that
// an unchanged ring tells that no verdict has changed. Traffic is logged below that level. These lines are
// not in the fingerprint either: the verdicts of a worker that lacks them are just read more often.
const (
	checkLog     = "checks"
	checkLogRing = "\nring " + checkLog + "\n    format iso\n    maxlen 200\n"
	logChecks    = "    log ring@" + checkLog + " local0 notice\n    option log-health-checks\n"
)

// fingerprint changes with everything that only a reload can change. HAProxy gives
// it back as its description, which tells what a running worker has loaded.
func fingerprint(all balancers) string {
	sum := sha256.New()
	sum.Write([]byte(preamble))
	for _, b := range hostlb.Sorted(all) {
		if b.Parked == nil {
			sum.Write([]byte(b.static))
		}
	}
	return fmt.Sprintf("%x", sum.Sum(nil)[:12])
}

// render returns the whole configuration.
func (all balancers) render() []byte {
	out := all.configHead()
	for _, b := range hostlb.Sorted(all) {
		out = b.appendConfig(out)
	}
	return out
}

// configHead returns the configuration up to the first balancer.
func (all balancers) configHead() []byte {
	out := fmt.Appendf(nil, preamble+keepOldWorkers, fingerprint(all))
	if checked := all.withChecks(); len(checked) > 0 {
		servers := 0
		for _, b := range checked {
			servers += len(b.Servers)
		}
		out = fmt.Appendf(out, spreadChecks, min(max(servers, minSpreadMillis), maxSpreadMillis))
		out = append(out, checkLogRing...)
	}
	return out
}

// appendConfig adds the balancer's part of the configuration.
func (b *balancer) appendConfig(out []byte) []byte {
	out = append(out, b.heading...)
	if b.Parked != nil {
		return append(out, "# is left out until its addresses and ports are free.\n"...)
	}
	return b.appendSections(out)
}

// appendSections adds a section for each listener.
func (b *balancer) appendSections(out []byte) []byte {
	for i, listener := range b.Spec.Listeners {
		out = append(out, b.sectionHeads[i]...)
		if b.Spec.HealthCheck != nil {
			out = append(out, logChecks...)
		}
		if limit := b.connectionLimit(); limit > 0 {
			out = fmt.Appendf(out, limitLine, limit)
		}
		for _, s := range b.slots {
			if s.Listener == listener.Port && s.State != hostlb.Unlisted {
				out = append(out, s.line...)
			}
		}
	}
	return out
}

// renderHeads returns each listener's section up to its servers, and the balancer's static text.
func (b *balancer) renderHeads() (heads []string, static string, err error) {
	settings, err := b.settings()
	if err != nil {
		return nil, "", err
	}
	for _, listener := range b.Spec.Listeners {
		head := fmt.Appendf(nil, "listen %s\n", b.proxyName(listener.Port))
		for _, address := range b.Addresses {
			words := bindWords(netip.AddrPortFrom(address, listener.Port))
			if b.Floats(address) {
				// This binds an address that the machine does not have, and needs no privilege.
				words += " transparent"
			}
			head = fmt.Appendf(head, "    bind %s\n", words)
		}
		for _, line := range settings {
			head = fmt.Appendf(head, "    %s\n", line)
		}
		heads = append(heads, string(head))
	}
	options := b.serverOptions()
	return heads, strings.Join(heads, options) + options, nil
}

func bindWords(socket netip.AddrPort) string {
	if socket.Addr() == netip.IPv6Unspecified() {
		return socket.String() + " v4v6"
	}
	return socket.String()
}

func (b *balancer) settings() ([]string, error) {
	lines, err := balanceLines(&b.Spec)
	if err != nil {
		return nil, err
	}
	// HAProxy matches an address against ranges of the other family too, so that
	// ::/0 would admit every IPv4 client. Hence a list for each family.
	ranges := b.sourceRanges()
	lines = append(lines,
		"acl ipv4 src ::ffff:0:0/96",
		"tcp-request connection reject if ipv4 !{ src -n -f "+ranges[0].file+" }",
		"tcp-request connection reject if !ipv4 !{ src -n -f "+ranges[1].file+" }",
		// A health check connects under the same timeout as traffic.
		fmt.Sprintf("timeout connect %ds", cmp.Or(b.check.timeoutSeconds, defaultConnectSeconds)))
	if idle := b.Spec.IdleTimeoutSeconds; idle != nil {
		lines = append(lines, fmt.Sprintf("timeout client %ds", *idle), fmt.Sprintf("timeout server %ds", *idle))
	}
	if b.Spec.FailsOpen() || b.Spec.BackupSelector != nil {
		lines = append(lines, "option allbackups")
	}
	if b.connectionLimit() > 0 {
		lines = append(lines, fmt.Sprintf("timeout queue %dms", provider.QueueTimeout.Milliseconds()))
	}
	return append(lines, b.check.lines...), nil
}

// serverWords follows a server's name, in the file and in "add server" alike.
// A server that gets no new connections has weight 0. Maintenance mode would
// not do: under a health check it cuts the open connections.
func (b *balancer) serverWords(s *hostlb.Server) string {
	words := fmt.Sprintf("%s id %d weight %d%s", s.Target, idOf(s), s.EffectiveWeight(), b.serverOptions())
	if s.Standby {
		words += " backup"
	}
	if s.CheckPort != s.Target.Port() {
		words += fmt.Sprintf(" port %d", s.CheckPort)
	} else if b.Spec.HealthCheck != nil && b.sendsProxyHeader() {
		// Implied in the file, but not for a server added at run time.
		words += " check-send-proxy"
	}
	return words
}

func (b *balancer) sendsProxyHeader() bool { return ptr.Deref(b.Spec.ProxyProtocol, false) }

func (b *balancer) serverOptions() string { return b.proxyHeaderOption() + b.check.options }

func (b *balancer) proxyHeaderOption() string {
	if b.sendsProxyHeader() {
		return " send-proxy-v2"
	}
	return ""
}

// serverLines returns a server's part of the configuration.
func (b *balancer) serverLines(key serverKey, s *hostlb.Server) string {
	lines := fmt.Sprintf("    server %s %s\n", key.name, b.serverWords(s))
	if b.Spec.FailsOpen() {
		lines += fmt.Sprintf("    server %s %s\n", key.twin().name, b.twinWords(s))
	}
	return lines
}

// rangeList is the clients of one family that a balancer admits. It is a file
// because a line of the configuration takes too few words.
type rangeList struct {
	file     string
	prefixes []string
}

// sourceRanges returns the lists for IPv4 and IPv6. A balancer that admits everyone
// has them too, so that it can be restricted without a reload.
func (b *balancer) sourceRanges() [2]rangeList {
	base := includeDir + "/" + escapeName(b.ID)
	lists := [2]rangeList{{file: base + ".ipv4"}, {file: base + ".ipv6"}}
	if len(b.Spec.SourceRanges) == 0 {
		lists[0].prefixes, lists[1].prefixes = []string{"0.0.0.0/0"}, []string{"::/0"}
	}
	for _, prefix := range b.Spec.SourceRanges {
		// The remote protocol takes any spelling that the API does.
		prefix = cidr.Canonical(prefix)
		list := &lists[1]
		if prefix.Addr().Is4() {
			list = &lists[0]
		}
		list.prefixes = append(list.prefixes, prefix.String())
	}
	for i := range lists {
		slices.Sort(lists[i].prefixes)
		lists[i].prefixes = slices.Compact(lists[i].prefixes)
	}
	return lists
}

// includes returns the files that the balancer's sections refer to, by name.
func (b *balancer) includes() map[string][]byte {
	files := map[string][]byte{}
	for _, list := range b.sourceRanges() {
		var content []byte
		for _, prefix := range list.prefixes {
			content = fmt.Appendln(content, prefix)
		}
		files[list.file] = content
	}
	if b.check.caFile != "" {
		files[b.check.caFile] = b.check.caPEM
	}
	return files
}
