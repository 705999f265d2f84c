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

// parseSessions returns the handles of clients' sessions by server, from the reply to "show sess".
func parseSessions(reply string) map[serverKey][]string {
	sessions := map[serverKey][]string{}
	for line := range strings.Lines(reply) {
		handle, rest, _ := strings.Cut(line, ": ")
		if _, err := strconv.ParseUint(handle, 0, 64); err != nil || !strings.HasPrefix(rest, "proto=tcp") {
			continue
		}
		key := serverKey{proxy: wordAfter(rest, " be="), name: wordAfter(rest, " srv=")}.owner()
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
