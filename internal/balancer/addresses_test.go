package balancer

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/internal/announce"
	"github.com/peer-apiserver/peer-apiserver/internal/announce/rule"
	"github.com/peer-apiserver/peer-apiserver/internal/provider/remote/protocol"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

// No announcer runs in these tests, so they change no address of the machine.

const (
	testKey      = "MDEyMzQ1Njc4OTAxMjM0NTY3ODkwMTIzNDU2Nzg5MDE="
	announceBody = `{"term": 5, "sequence": 10, "mode": "Layer2", "name": "lb1",
		"others": [{"name": "lb2", "address": "192.0.2.22:7443", "key": "` + testKey + `"}]}`
	// addressFileV1 is as the first release with floating addresses writes it.
	addressFileV1 = `{"version":1,"orders":{"term":0,"sequence":0,"mode":"Layer2","name":"lb1","drained":true,` +
		`"others":[{"name":"lb2","address":"192.0.2.22:7443","key":"` + testKey + `"}]},"applied":{"term":5,"sequence":7},"addresses":["192.0.2.100"]}` + "\n"
)

func TestAnnounceIsValidatedAndOrdered(t *testing.T) {
	for _, test := range []struct {
		old, new string
		code     protocol.Code
	}{
		{`"sequence": 10`, `"sequence": 11, "novel": 1`, ""},
		{`"sequence": 10`, `"sequence": 9`, protocol.CodeStale},
		{`"term": 5`, `"term": 4`, protocol.CodeStale},
		{`Layer2`, `BGP`, protocol.CodeUnsupported},
		{`"lb1"`, `""`, protocol.CodeInvalid},
		{`"lb2"`, `"lb1"`, protocol.CodeInvalid},
		{testKey, ``, protocol.CodeInvalid},
	} {
		h, _ := newTestHandler(t, t.TempDir())
		if got := send(t, h, protocol.PathAnnounce, announceBody); got.Code != "" {
			t.Fatal(got.Error)
		}
		if got := send(t, h, protocol.PathAnnounce, strings.Replace(announceBody, test.old, test.new, 1)); got.Code != test.code {
			t.Errorf("with %s: got %+v, want %q", test.new, got.Error, test.code)
		}
	}
}

func TestOrdersSurviveARestart(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "addresses.json")
	must(t, os.WriteFile(path, []byte("\ufeff"+strings.ReplaceAll(addressFileV1, "\n", "\r\n")), 0o600))
	plane := &recorder{last: &provider.Request{}}
	plane.last.Spec.Floating = []netip.Addr{netip.MustParseAddr("192.0.2.100")}
	a := newTestAddresses(t, dir, plane)
	if a.mode() != v1alpha1.AnnounceLayer2 || a.state.Applied != (rule.Version{Term: 5, Sequence: 7}) {
		t.Fatalf("read %+v", a.state)
	}

	a.applied(protocol.Stamp{Term: 5, Sequence: 9})
	a.applied(protocol.Stamp{Term: 5, Sequence: 8})
	a.setOrders(t.Context(), a.state.Orders)
	content, err := os.ReadFile(path)
	if want := strings.Replace(addressFileV1, `"sequence":7`, `"sequence":9`, 1); string(content) != want {
		t.Errorf("saved %s, %v; want %s", content, err, want)
	}
	if info, err := os.Stat(path); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the file with the keys is %v, %v", info, err)
	}
}

func TestDamagedOrdersAreSetAside(t *testing.T) {
	for _, content := range []string{"", addressFileV1[:80], strings.Replace(addressFileV1, testKey, "", 1)} {
		dir := t.TempDir()
		must(t, os.WriteFile(filepath.Join(dir, "addresses.json"), []byte(content), 0o600))
		a := newTestAddresses(t, dir, &recorder{})
		if !reflect.DeepEqual(a.state, addressState{}) || !strings.Contains(a.file.files.Problems(), "addresses.json.damaged-") {
			t.Errorf("%q gives the state %+v and the problems %q", content, a.state, a.file.files.Problems())
		}
	}
}

func TestCursorFollowsTheReport(t *testing.T) {
	report := func(held bool) *announce.Report {
		return &announce.Report{Addresses: []announce.AddressReport{{IP: netip.MustParseAddr("192.0.2.100"), Held: held}}}
	}
	if first, same, other := addressesReply(report(true)), addressesReply(report(true)), addressesReply(report(false)); first.Cursor != same.Cursor || first.Cursor == other.Cursor {
		t.Errorf("the cursors are %q and %q for one report, and %q for another", first.Cursor, same.Cursor, other.Cursor)
	}
}

func TestAHostThatRunsAnOldSpecDoesNotCountAsUpToDate(t *testing.T) {
	const fallback, other = `"fallback": true, "id": "db"`, `"id": "web"`
	a := newTestAddresses(t, t.TempDir(), &recorder{})
	h := newTestHandlerWith(t, t.TempDir(), &recorder{}, a)
	for i, call := range []struct {
		path, fields string
		applied      int64
	}{
		{protocol.PathEnsure, `"id": "db"`, 1},
		{protocol.PathEnsure, fallback, 1},
		{protocol.PathEnsure, other, 1},
		{protocol.PathEnsure, `"id": "db"`, 4},
		{protocol.PathEnsure, fallback, 4},
		{protocol.PathDelete, `"id": "db"`, 4},
		{protocol.PathEnsure, other, 7},
	} {
		body := fmt.Sprintf(`{"term": 5, "sequence": %d, %s, "namespace": "default", "name": "db",
			"spec": {"listeners": [{"port": 15432, "protocol": "TCP"}]}}`, i+1, call.fields)
		if got := send(t, h, call.path, body); got.Code != "" || a.state.Applied.Sequence != call.applied {
			t.Errorf("call %d: got %+v and the sequence %d, want %d", i+1, got.Error, a.state.Applied.Sequence, call.applied)
		}
	}
}
