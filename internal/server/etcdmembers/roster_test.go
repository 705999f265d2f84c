package etcdmembers

import (
	"slices"
	"strings"
	"testing"
)

func TestRosterAvoidsOnlyMembersThatFallBehind(t *testing.T) {
	times := strings.Repeat
	withoutC := times("ab", dropAfter)
	// Each letter of passes is a check that the member of that name passed.
	for name, test := range map[string]struct{ passes, inUse string }{
		"nobody has answered":            {"", "abc"},
		"all answer":                     {times("abc", 100), "abc"},
		"one is slower":                  {times(times("ab", dropAfter-1)+"c", 100), "abc"},
		"one is silent":                  {withoutC, "ab"},
		"two are silent":                 {times("a", dropAfter), "a"},
		"one has just come back":         {withoutC + times("abc", restoreAfter-1), "ab"},
		"one has been back for a while":  {withoutC + times("abc", restoreAfter), "abc"},
		"one comes and goes":             {times(withoutC+times("abc", restoreAfter-1), 10), "ab"},
		"only an avoided one answers":    {withoutC + times("c", dropAfter), "c"},
		"one comes back as another goes": {withoutC + times("ac", dropAfter), "a"},
	} {
		t.Run(name, func(t *testing.T) {
			all := []string{"a", "b", "c"}
			r := newRoster(all)
			reported := slices.Clone(all)
			for address := range strings.SplitSeq(test.passes, "") {
				dropped, restored := r.passed(address)
				reported = slices.DeleteFunc(reported, func(m string) bool { return slices.Contains(dropped, m) })
				if restored {
					reported = append(reported, address)
				}
				if len(reported) == 0 {
					t.Fatal("no member is in use")
				}
			}
			slices.Sort(reported)
			inUse := slices.DeleteFunc(all, func(m string) bool { return !r.inUse(m) })
			if strings.Join(inUse, "") != test.inUse || !slices.Equal(reported, inUse) {
				t.Errorf("%v are in use, and %v by what was reported; want %s", inUse, reported, test.inUse)
			}
		})
	}
}

func TestAMemberIsUntriedUntilItAnswersOrIsAvoided(t *testing.T) {
	withoutC := strings.Repeat("ab", dropAfter)
	// Each letter of passes is a check that the member of that name passed.
	for name, test := range map[string]struct{ passes, untried string }{
		"nobody has answered":       {"", "abc"},
		"all have answered":         {"abc", ""},
		"one is about to be judged": {strings.Repeat("ab", dropAfter-1), "c"},
		"one is avoided":            {withoutC, ""},
		"two are avoided":           {strings.Repeat("a", dropAfter), ""},
		"one is back in use":        {withoutC + strings.Repeat("abc", restoreAfter), ""},
	} {
		r := newRoster([]string{"a", "b", "c"})
		for address := range strings.SplitSeq(test.passes, "") {
			r.passed(address)
		}
		if got := strings.Join(r.untried(), ""); got != test.untried {
			t.Errorf("%s: %q are untried, want %q", name, got, test.untried)
		}
	}
}
