package haproxy

import (
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestAServerGetsWhatOldWorkersLeaveOfItsLimit(t *testing.T) {
	key := serverKey{"p", "a"}
	for name, test := range map[string]struct {
		current           string
		limit, openBefore int32
		want              []step
	}{
		"no limit":                {"", 0, 3, nil},
		"a limit set by hand":     {"5", 0, 0, []step{{"set maxconn server p/a 0"}}},
		"a new worker":            {"1", 10, 0, []step{{"set maxconn server p/a 10"}}},
		"old connections":         {"10", 10, 3, []step{{"set maxconn server p/a 7"}}},
		"nothing has changed":     {"7", 10, 3, nil},
		"old workers have it all": {"7", 10, 10, []step{{"set maxconn server p/a 1"}}},
	} {
		got := limitSteps([]statRow{{key: key, limit: test.current}}, test.limit, func(serverKey) int32 { return test.openBefore })
		if diff := cmp.Diff(test.want, got); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
	}
}

func TestWaitingClientsAreMovedOn(t *testing.T) {
	server := func(name string, weight uint64, open int32, queued uint64) statRow {
		return statRow{key: serverKey{"p", name}, limit: "2", status: "UP", weight: weight, open: open, queued: queued}
	}
	down := server("down", 1, 0, 0)
	down.status = "DOWN 1/2"
	rows := []statRow{server("full", 1, 2, 0), server("draining", 0, 2, 1), server("drained", 0, 0, 0), down, server("free", 1, 1, 0), server("BACKEND", 3, 5, 4)}
	want := []step{{"set maxconn server p/free 2"}}
	if diff := cmp.Diff(want, limitSteps(rows, 2, func(serverKey) int32 { return 0 })); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}
