package haproxy

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// serverKey is a server as HAProxy names it.
type serverKey struct{ proxy, name string }

func (k serverKey) String() string { return k.proxy + "/" + k.name }

// processes is the reply to "show proc".
type processes struct {
	master, reloads int
	// worker is the ID of the current worker, or 0.
	worker int
	// old is the workers that only finish their connections, the oldest first.
	old []int
}

// newest returns the current worker, or else the latest of the old ones, or else 0.
func (p processes) newest() int {
	if p.worker == 0 && len(p.old) > 0 {
		return p.old[len(p.old)-1]
	}
	return p.worker
}

func parseProcesses(reply string) (processes, error) {
	var procs processes
	var section string
	age := map[int]int{}
	for line := range strings.Lines(reply) {
		fields := strings.Fields(line)
		if strings.HasPrefix(line, "#") {
			section = strings.TrimSpace(line)
		}
		if len(fields) < 3 {
			continue
		}
		pid, pidErr := strconv.Atoi(fields[0])
		reloads, reloadsErr := strconv.Atoi(fields[2])
		switch {
		case pidErr != nil || reloadsErr != nil:
		case fields[1] == "master":
			procs.master, procs.reloads = pid, reloads
		case section == "# workers":
			procs.worker = pid
		case section == "# old workers":
			procs.old = append(procs.old, pid)
			age[pid] = reloads
		}
	}
	if procs.master == 0 {
		return processes{}, fmt.Errorf("HAProxy's list of processes has no master: %.200q", reply)
	}
	slices.SortStableFunc(procs.old, func(a, b int) int { return age[b] - age[a] })
	return procs, nil
}

// infoField returns a field of the reply to "show info", or "".
func infoField(reply, name string) string {
	for line := range strings.Lines(reply) {
		if value, ok := strings.CutPrefix(line, name+":"); ok {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

// liveServer is a line of the reply to "show servers state".
type liveServer struct {
	key           serverKey
	address, port string
	// checkAddress is "-" and checkPort "0" if they are those of the traffic.
	checkAddress, checkPort string
	weight                  int
	down                    bool
	// disabled is true in HAProxy's maintenance and drain modes. A server that was just added is in maintenance.
	disabled bool
	checking bool
	// fields is the whole line.
	fields []string
}

// The columns of version 1 of "show servers state".
const (
	columnProxy         = 1
	columnName          = 3
	columnAddress       = 4
	columnState         = 5
	columnAdminState    = 6
	columnWeight        = 7
	columnInitialWeight = 8
	columnCheckState    = 13
	columnPort          = 18
	columnCheckPort     = 21
	columnCheckAddress  = 22

	checkEnabled = 0x04
)

func parseServers(reply string) ([]liveServer, error) {
	version, rest, _ := strings.Cut(reply, "\n")
	if version != "1" {
		return nil, fmt.Errorf("%w to list its servers: %.200q", errRefused, reply)
	}
	var servers []liveServer
	for line := range strings.Lines(rest) {
		fields := strings.Fields(line)
		if len(fields) == 0 || fields[0] == "#" {
			continue
		}
		if len(fields) <= columnCheckAddress {
			return nil, fmt.Errorf("HAProxy's line for a server is too short: %.200q", line)
		}
		weight, weightErr := strconv.Atoi(fields[columnWeight])
		checkState, checkErr := strconv.Atoi(fields[columnCheckState])
		if weightErr != nil || checkErr != nil {
			return nil, fmt.Errorf("HAProxy's line for a server lacks a number: %.200q", line)
		}
		servers = append(servers, liveServer{
			key:          serverKey{proxy: fields[columnProxy], name: fields[columnName]},
			address:      fields[columnAddress],
			port:         fields[columnPort],
			checkAddress: fields[columnCheckAddress],
			checkPort:    fields[columnCheckPort],
			weight:       weight,
			down:         fields[columnState] == "0",
			disabled:     fields[columnAdminState] != "0",
			checking:     checkState&checkEnabled != 0,
			fields:       fields,
		})
	}
	return servers, nil
}

// statRow is a line of the reply to "show stat". A frontend has the name FRONTEND.
type statRow struct {
	key serverKey
	// busy is true if it has connections, and limit is the most that it may have, or "".
	busy          bool
	limit, status string
}

func parseStats(reply string) ([]statRow, error) {
	const (
		header                                    = "# pxname,svname,qcur,qmax,scur,"
		columnSessions, columnLimit, columnStatus = 4, 6, 17
	)
	if !strings.HasPrefix(reply, header) {
		return nil, fmt.Errorf("%w to give its statistics: %.200q", errRefused, reply)
	}
	var rows []statRow
	for line := range strings.Lines(reply) {
		if fields := strings.SplitN(line, ",", columnStatus+2); line[0] != '#' && len(fields) > columnStatus {
			rows = append(rows, statRow{
				key:  serverKey{proxy: fields[0], name: fields[1]},
				busy: fields[columnSessions] != "0", limit: fields[columnLimit], status: fields[columnStatus],
			})
		}
	}
	return rows, nil
}

// parseSessions returns the handles of clients' sessions by server, from the reply to "show sess".
func parseSessions(reply string) map[serverKey][]string {
	sessions := map[serverKey][]string{}
	for line := range strings.Lines(reply) {
		handle, rest, _ := strings.Cut(line, ": ")
		if _, err := strconv.ParseUint(handle, 0, 64); err != nil || !strings.HasPrefix(rest, "proto=tcp") {
			continue
		}
		key := serverKey{proxy: wordAfter(rest, " be="), name: wordAfter(rest, " srv=")}
		sessions[key] = append(sessions[key], handle)
	}
	return sessions
}

func wordAfter(line, marker string) string {
	_, rest, _ := strings.Cut(line, marker)
	word, _, _ := strings.Cut(rest, " ")
	return strings.Clone(strings.TrimSpace(word))
}

// parsePatterns returns the sorted patterns in the reply to "show acl".
func parsePatterns(reply string) []string {
	var patterns []string
	for line := range strings.Lines(reply) {
		_, pattern, _ := strings.Cut(line, " ")
		patterns = append(patterns, strings.TrimSpace(pattern))
	}
	slices.Sort(patterns)
	return patterns
}

// parseListVersion returns the number in the reply to "prepare acl".
func parseListVersion(reply string) (uint64, bool) {
	digits, created := strings.CutPrefix(reply, "New version created: ")
	version, err := strconv.ParseUint(digits, 10, 64)
	return version, created && err == nil
}
