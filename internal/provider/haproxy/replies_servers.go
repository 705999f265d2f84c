package haproxy

// This file reads what HAProxy says of its servers.

import (
	"bufio"
	"bytes"
	"cmp"
	"fmt"
	"io"
	"math"
	"strconv"
	"strings"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
)

// liveServer is a line of the reply to "show servers state". The zero value is a server that does not exist.
type liveServer struct {
	key           serverKey
	exists        bool
	address, port string
	// checkAddress is "-" and checkPort "0" if they are those of the traffic.
	checkAddress, checkPort string
	weight                  int
	backup                  bool
	// A server that is neither down nor stopping is up. ageSeconds is how long it has been in its state.
	down, stopping bool
	ageSeconds     int
	// disabled is true in HAProxy's maintenance and drain modes. A server that was just added is in maintenance.
	disabled bool
	// hasCheck is true if a check is configured, and checking if it is also switched on.
	hasCheck, checking, inProgress bool
	// result is that of the last check, and status is HAProxy's number for it.
	result checkResult
	status int
	// health counts the passes of a server that is down. For one that is up, it is successThreshold
	// when the next failure takes it down, and one more for each further failure that it may have.
	health int
}

type liveServers map[serverKey]liveServer

type checkResult int

const (
	noResult checkResult = iota
	passed
	failed
)

// The columns of version 1 of "show servers state".
const (
	columnProxy        = 1
	columnID           = 2
	columnName         = 3
	columnAddress      = 4
	columnState        = 5
	columnAdminState   = 6
	columnWeight       = 7
	columnAge          = 9
	columnCheckStatus  = 10
	columnHealth       = 12
	columnCheckState   = 13
	columnPort         = 18
	columnCheckPort    = 21
	columnCheckAddress = 22
)

// The values in those columns.
const (
	stateStopped, stateRunning, stateStopping = 0, 2, 3

	checkInProgress, checkConfigured, checkEnabled = 0x01, 0x02, 0x04

	statusUnchecked, statusLastWithoutResult      = 1, 3
	statusTCPOK, statusTLSOK, statusApplicationOK = 6, 9, 15
)

func resultOf(status int) checkResult {
	switch {
	case status <= statusLastWithoutResult:
		return noResult
	case status == statusTCPOK, status == statusTLSOK, status == statusApplicationOK:
		return passed
	}
	return failed
}

func parseServers(reply string) (liveServers, error) {
	version, rest, _ := strings.Cut(reply, "\n")
	if version != "1" {
		return nil, fmt.Errorf("%w to list its servers: %.200q", errRefused, reply)
	}
	servers := make(liveServers, strings.Count(rest, "\n"))
	for line := range strings.Lines(rest) {
		if line[0] == '#' || line[0] == '\n' {
			continue
		}
		// Every server is read several times a second, so a line allocates nothing.
		var fields [columnCheckAddress + 1]string
		unread := strings.TrimSpace(line)
		for i := range fields {
			fields[i], unread, _ = strings.Cut(unread, " ")
		}
		valid := fields[columnCheckAddress] != ""
		number := func(column int) int {
			n, err := strconv.Atoi(fields[column])
			valid = valid && err == nil
			return n
		}
		state, checkState, status := number(columnState), number(columnCheckState), number(columnCheckStatus)
		key := serverKey{proxy: fields[columnProxy], name: fields[columnName]}
		servers[key] = liveServer{
			key:          key,
			exists:       true,
			address:      fields[columnAddress],
			port:         fields[columnPort],
			checkAddress: fields[columnCheckAddress],
			checkPort:    fields[columnCheckPort],
			weight:       number(columnWeight),
			backup:       number(columnID) >= backupNumbers,
			down:         state == stateStopped,
			stopping:     state == stateStopping,
			ageSeconds:   number(columnAge),
			disabled:     fields[columnAdminState] != "0",
			hasCheck:     checkState&checkConfigured != 0,
			checking:     checkState&checkEnabled != 0,
			inProgress:   checkState&checkInProgress != 0,
			result:       resultOf(status),
			status:       status,
			health:       number(columnHealth),
		}
		if !valid {
			return nil, fmt.Errorf("HAProxy's line for a server is too short or lacks a number: %.200q", line)
		}
	}
	return servers, nil
}

// statRow is a line of the reply to "show stat". A frontend has the name FRONTEND.
type statRow struct {
	key serverKey
	// open is its number of connections, and limit is the most that it may have, or "".
	open          int32
	limit, status string
	// queued is its number of waiting clients, and weight a server's present one.
	queued, weight uint64
	totals         hostlb.Totals
	// checkStatus names the last check's result, such as L7STS, after "* " if the next is under way.
	// checkCode is its HTTP status, and checkDetails is HAProxy's own words. Either may be missing.
	checkStatus, checkDetails string
	checkCode                 uint64
}

// The columns of "show stat".
const (
	columnOpen, columnLimit, columnTotal, columnBytesIn, columnBytesOut = 4, 6, 7, 8, 9
	columnErrors, columnRetries, columnRedispatches, columnStatus       = 13, 15, 16, 17
	columnQueued, columnStatWeight                                      = 2, 18
	columnCheck, columnCheckCode, columnCheckDetails                    = 36, 37, 56
)

func checkStatsHeader(reply string) error {
	if !strings.HasPrefix(reply, "# pxname,svname,qcur,qmax,scur,") {
		return fmt.Errorf("%w to give its statistics: %.200q", errRefused, reply)
	}
	return nil
}

// parseBusy returns the rows of "show stat" that have connections. Each drain
// asks for them, and the reply can have megabytes, so it keeps only one line at a time.
func parseBusy(reply io.Reader) (busy []serverKey, _ error) {
	lines := bufio.NewScanner(reply)
	lines.Buffer(make([]byte, 32<<10), math.MaxInt32)
	lines.Scan()
	if err := cmp.Or(lines.Err(), checkStatsHeader(lines.Text())); err != nil {
		return nil, err
	}
	for lines.Scan() {
		var fields [columnOpen + 1][]byte
		unread := lines.Bytes()
		for i := range fields {
			fields[i], unread, _ = bytes.Cut(unread, []byte(","))
		}
		if open := string(fields[columnOpen]); open != "" && open != "0" {
			busy = append(busy, serverKey{proxy: string(fields[0]), name: string(fields[1])}.owner())
		}
	}
	return busy, lines.Err()
}

func parseStats(reply string) ([]statRow, error) {
	if err := checkStatsHeader(reply); err != nil {
		return nil, err
	}
	var rows []statRow
	for line := range strings.Lines(reply) {
		fields := strings.SplitN(line, ",", columnCheckDetails+2)
		if line[0] == '#' || len(fields) <= columnCheckDetails {
			continue
		}
		// A counter that does not apply is empty.
		number := func(column int) uint64 {
			n, _ := strconv.ParseUint(fields[column], 10, 64)
			return n
		}
		rows = append(rows, statRow{
			key:  serverKey{proxy: fields[0], name: fields[1]},
			open: int32(number(columnOpen)), limit: fields[columnLimit], status: fields[columnStatus],
			queued: number(columnQueued), weight: number(columnStatWeight),
			totals: hostlb.Totals{
				Connections: number(columnTotal), BytesSent: number(columnBytesIn), BytesReceived: number(columnBytesOut),
				// HAProxy counts only a connection's last try as an error.
				Errors: number(columnErrors) + number(columnRetries) + number(columnRedispatches),
			},
			checkStatus: fields[columnCheck], checkCode: number(columnCheckCode), checkDetails: fields[columnCheckDetails],
		})
	}
	return rows, nil
}
