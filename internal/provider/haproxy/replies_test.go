package haproxy

import (
	"bytes"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
)

const (
	processesReply = `#<PID>          <type>          <reloads>       <uptime>        <version>
100             master          3 [failed: 1]   0d00h00m09s     2.6.12
# workers
104             worker          0               0d00h00m01s     2.6.12
# old workers
103             worker          1               0d00h00m02s     2.6.12
101             worker          3               0d00h00m09s     2.6.12
# programs`
	serversReply = `1
# be_id be_name srv_id srv_name srv_addr srv_op_state srv_admin_state srv_uweight srv_iweight
2 id:80 7 a:01 192.0.2.1 0 0 3 1 5 8 2 0 6 0 0 0 - 8080 - 0 0 - - 0`
	statReply = `# pxname,svname,qcur,qmax,scur,smax,
id:80,a:01,0,0,2,2,5,7,10,20,,0,,1,0,2,3,UP,1,,,,,,,,,,,,,,,,,,L7STS,503,,,,,,,,,,,,,,,,,,,why,
id:80,b:02,0,0,0,9,,9,0,0,,0,,0,0,0,0,no check,1,,,,,,,,,,,,,,,,,,,,,,,,,,,,,,,,,,,,,,,`
	sessionsReply = `0x7f01: proto=tcpv4 src=192.0.2.9:1 fe=id:80 be=id:80 srv=a:01 ts=00
0x7f02: proto=sockpair ts=00 fe=GLOBAL be=<NONE> srv=<none> ts=00`
)

func TestRepliesAreRead(t *testing.T) {
	a := serverKey{"id:80", "a:01"}
	if got, err := parseProcesses(processesReply); err != nil || !reflect.DeepEqual(got, processes{master: 100, reloads: 3, worker: 104, old: []int{101, 103}}) {
		t.Errorf("processes: %+v, %v", got, err)
	}
	servers, err := parseServers(serversReply)
	if err != nil || len(servers) != 1 {
		t.Fatalf("servers: %+v, %v", servers, err)
	}
	if servers[a] != (liveServer{
		key: a, exists: true, address: "192.0.2.1", port: "8080", checkAddress: "-", checkPort: "0", weight: 3,
		down: true, ageSeconds: 5, hasCheck: true, checking: true, result: failed, status: 8,
	}) {
		t.Errorf("server: %+v", servers[a])
	}
	if got, err := parseStats(statReply); err != nil || !slices.Equal(got, []statRow{
		{
			key: a, open: 2, limit: "5", status: "UP", weight: 1, totals: hostlb.Totals{Connections: 7, Errors: 6, BytesSent: 10, BytesReceived: 20},
			checkStatus: "L7STS", checkCode: 503, checkDetails: "why",
		},
		{key: serverKey{"id:80", "b:02"}, status: "no check", weight: 1, totals: hostlb.Totals{Connections: 9}},
	}) {
		t.Errorf("statistics: %+v, %v", got, err)
	}
	if got, err := parseBusy(strings.NewReader(statReply)); err != nil || !slices.Equal(got, []serverKey{a}) {
		t.Errorf("busy servers: %v, %v", got, err)
	}
	if got := parseSessions(sessionsReply); !reflect.DeepEqual(got, map[serverKey][]string{a: {"0x7f01"}}) {
		t.Errorf("sessions: %v", got)
	}
}

func TestARefusalIsNotAnEmptyList(t *testing.T) {
	for _, reply := range []string{"", "No such proxy.", "Permission denied"} {
		_, processesErr := parseProcesses(reply)
		_, serversErr := parseServers(reply)
		_, statsErr := parseStats(reply)
		_, busyErr := parseBusy(strings.NewReader(reply))
		if processesErr == nil || serversErr == nil || statsErr == nil || busyErr == nil {
			t.Errorf("%q gave errors %v, %v, %v and %v", reply, processesErr, serversErr, statsErr, busyErr)
		}
	}
}

func TestOldHAProxyIsRefused(t *testing.T) {
	for banner, ok := range map[string]bool{
		"HAProxy version 2.6.12-1+deb12u4 2023/10/17": true, "HAProxy version 3.2-dev1 x": true,
		"HAProxy version 2.4.22 x": false, "HA-Proxy version 1.8.19 x": false, "": false,
	} {
		if err := checkVersion(banner); (err == nil) != ok {
			t.Errorf("%q: %v", banner, err)
		}
	}
}

func TestASecondCommandIsNeverSent(t *testing.T) {
	for _, command := range []string{"a;b", "a\nb", "a <<", `a\`} {
		if _, err := socket(t.TempDir() + "/none").ask(command); err == nil || !strings.Contains(err.Error(), "not a single command") {
			t.Errorf("%q: %v", command, err)
		}
	}
}

func FuzzReplies(f *testing.F) {
	for _, reply := range []string{processesReply, serversReply, statReply, sessionsReply, "0x1 192.0.2.0/24"} {
		f.Add(reply)
	}
	f.Fuzz(func(t *testing.T, reply string) {
		_, _ = parseProcesses(reply)
		_, _ = parseServers(reply)
		_, _ = parseStats(reply)
		_, _ = parseBusy(strings.NewReader(reply))
		_ = parsePatterns(reply)
		// A handle goes back to HAProxy in a command.
		for _, handles := range parseSessions(reply) {
			if all := strings.Join(handles, ""); all != escape(all, "_", "?%x") {
				t.Errorf("handles %q", handles)
			}
		}
	})
}

func FuzzState(f *testing.F) {
	f.Add(encodeState(nil))
	f.Add(append([]byte("\ufeff"), encodeState(balancers{"id": mustBuild(f, nil, healthy(nil), epoch)})...))
	f.Add([]byte(`{"version":2}`))
	f.Fuzz(func(t *testing.T, content []byte) {
		all, err := decodeState(content)
		if err != nil {
			return
		}
		again, err := decodeState(encodeState(all))
		if err != nil || !bytes.Equal(again.render(), all.render()) {
			t.Errorf("saving and loading changes the configuration: %v", err)
		}
	})
}

func TestOnlyANumberIsTakenAsTheVersionOfAList(t *testing.T) {
	if version, ok := parseListVersion("New version created: 12"); !ok || version != 12 {
		t.Errorf("got %d, %v; want 12", version, ok)
	}
	for _, reply := range []string{"New version created: 1 other.ipv4", "New version created: ", "New version created: -1", "Unknown ACL identifier.", "7"} {
		if version, ok := parseListVersion(reply); ok {
			t.Errorf("%q is taken as version %d", reply, version)
		}
	}
}

func FuzzAnInfoFieldIsFoundOnlyAtTheStartOfALine(f *testing.F) {
	f.Add("Pid: 1", " 42 ")
	f.Add("", "a: b")
	f.Fuzz(func(t *testing.T, description, pid string) {
		if strings.Contains(description+pid, "\n") {
			return
		}
		reply := "description: " + description + "\nPidfile: f\nPid:" + pid + "\nUptime: 1"
		if got := infoField(reply, "Pid"); got != strings.TrimSpace(pid) {
			t.Errorf("got %q from %q", got, reply)
		}
	})
}

func FuzzOnlyTheReleaseDecidesWhetherHAProxyWillDo(f *testing.F) {
	f.Add(uint8(2), uint8(6), "2023/12/16")
	f.Add(uint8(2), uint8(5), "HAProxy version 3.0.0")
	f.Add(uint8(2), uint8(10), "")
	f.Add(uint8(3), uint8(0), "\nStatus: stable")
	f.Fuzz(func(t *testing.T, major, minor uint8, rest string) {
		banner := fmt.Sprintf("HAProxy version %d.%d.12-1+deb12u1 %s", major, minor, rest)
		if err := checkVersion(banner); (err == nil) != (major > 2 || major == 2 && minor >= 6) {
			t.Errorf("%q: got %v", banner, err)
		}
	})
}

func FuzzAlertsMakeOneShortLineThatIgnoresWarnings(f *testing.F) {
	f.Add("[NOTICE]   (1) : version\n[ALERT]    (1) : config : unknown keyword\n[ALERT]    (1) : Fatal errors\n")
	f.Add("[ALERT] : " + strings.Repeat("é", 600))
	f.Fuzz(func(t *testing.T, output string) {
		got := alerts([]byte(output))
		if strings.Contains(got, "\n") || utf8.RuneCountInString(got) > 512 {
			t.Errorf("got %q", got)
		}
		if warned := alerts([]byte("[WARNING]  (1) : not an [ALERT]\n" + output)); warned != got {
			t.Errorf("got %q, and after a warning %q", got, warned)
		}
	})
}
