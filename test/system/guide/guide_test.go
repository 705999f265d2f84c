//go:build e2e

package guide

import (
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func mustParse(t *testing.T, page string) []Block {
	t.Helper()
	code, closed := framework.ParseCodeBlocks(strings.ReplaceAll(page, "~~~", "```"))
	if !closed {
		t.Fatal("the last block is not closed")
	}
	blocks, err := parse(code)
	framework.Must(t, err)
	return blocks
}

func TestParseFindsCommandsAndTheirMachines(t *testing.T) {
	got := mustParse(t, `## One
1. It was on **a**. Now, on **b**, **c**
   and **d**:

   ~~~console
   $ cat \
     - <<'EOF'
   $ text
   EOF
   out
   $ true
   ~~~
## Two
~~~yaml
# not a heading
~~~
~~~console
$ cat <<<word
~~~
`)
	want := []Block{
		{Heading: "One", Machines: []string{"b", "c", "d"}, Commands: []Command{
			{Text: "cat \\\n  - <<'EOF'\n$ text\nEOF", Output: []string{"out"}}, {Text: "true"},
		}},
		{Heading: "Two", Commands: []Command{{Text: "cat <<<word"}}},
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func TestCompareAllowsOnlyWhatVaries(t *testing.T) {
	for _, c := range []struct {
		shown, got string
		same       bool
	}{
		{"", "anything", true},
		{"a   Ready  5s", " a Ready 2m10s\n\n", true},
		{"a Ready 5s", "a NotReady 5s", false},
		{"a", "a\nb", false},
		{"a", "", false},
		{"a\n...\nd", "a\nb\nc\nd", true},
		{"a\n...\nd", "a\nb\nc", false},
		{"took ... in all", "took a long time in all", true},
		{"join pa1.peer...", "join pa1.peer.secret", true},
		{"join pa1.peer...", "join pa1.replica.secret", false},
		{"id vpc-1a", "id vpc-2b", true},
		{"id vpc-1a", "id none", false},
	} {
		if _, err := compare(strings.Split(c.shown, "\n"), c.got, []string{`vpc-\w+`}); (err == nil) != c.same {
			t.Errorf("%q against %q: %v", c.got, c.shown, err)
		}
	}
}

func TestReaderCarriesValuesAndSessions(t *testing.T) {
	r := Reader{
		Shells: map[string]Shell{"a": Local(t), "b": Local(t)}, Varying: []string{`vpc-\w+`},
		Repeat: regexp.MustCompile(`wc -l`), Failing: regexp.MustCompile(`^false`),
		Blocks: mustParse(t, `On **a**:
~~~console
$ export NAME=secret
$ mkdir sub && cd sub
$ echo join pa1.$NAME vpc-2b in ${PWD##*/}
join pa1... vpc-1a in sub
$ echo >>tries; wc -l <tries
3
$ false
~~~
On **b**:
~~~console
$ echo pa1... vpc-1a $NAME | tr .- __
pa1_secret vpc_2b
~~~
`),
	}
	r.Finish(t)
	if got := r.Real("pa1..."); got != "pa1.secret" {
		t.Errorf("the token is %q", got)
	}
}
