package statefile

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestRetrySavesOnlyWhatIsStillWanted(t *testing.T) {
	var files Tracker
	dir := filepath.Join(t.TempDir(), "absent")
	kept, removed := filepath.Join(dir, "kept"), filepath.Join(dir, "removed")
	before := files.Poll()
	files.Write(t.Context(), kept, []byte("old"))
	files.Write(t.Context(), kept, []byte("new"))
	files.Write(t.Context(), removed, []byte("x"))
	problems := files.Problems()
	if files.Retry(t.Context()); !strings.Contains(problems, "no such file") || files.Problems() != problems {
		t.Errorf("the problems were %q, and after a retry %q", problems, files.Problems())
	}

	if err := errors.Join(os.Mkdir(dir, 0o700), files.Remove(t.Context(), removed)); err != nil {
		t.Fatal(err)
	}
	files.Retry(t.Context())
	if content, err := os.ReadFile(kept); string(content) != "new" {
		t.Errorf("the file contains %q, %v", content, err)
	}
	if _, err := os.Stat(removed); err == nil {
		t.Error("the removed file is back")
	}
	if files.Problems() != "" || files.Poll() == before {
		t.Errorf("the problems are %q at revision %d, want none at a new revision", files.Problems(), files.Poll())
	}
}

func TestADamagedFileIsReportedAfterARestartToo(t *testing.T) {
	var first, second Tracker
	path := filepath.Join(t.TempDir(), "state")
	first.Write(t.Context(), path, nil)
	if err := first.SetAsideIfDamaged(t.Context(), path, errors.New("it is empty")); err != nil {
		t.Fatal(err)
	}
	if err := second.FindDamaged(filepath.Dir(path)); err != nil {
		t.Fatal(err)
	}
	if got := second.Problems(); !strings.Contains(got, path+".damaged-") || got != first.Problems() {
		t.Errorf("the problems are %q, and were %q", got, first.Problems())
	}
}

func TestOnlyADamagedFileIsSetAside(t *testing.T) {
	for content, want := range map[string]struct{ setAside, refused bool }{
		`{"version": 1, "name": "a"}`: {},
		"\ufeff{\"version\": 1}":      {},
		`{"version": 2, "name": []}`:  {refused: true},
		`{"version": 1, "name": []}`:  {setAside: true},
		`{"name": "a"}`:               {setAside: true},
		`null`:                        {setAside: true},
		``:                            {setAside: true},
	} {
		var files Tracker
		path := filepath.Join(t.TempDir(), "state")
		files.Write(t.Context(), path, []byte(content))
		var into struct{ Name string }
		err := files.SetAsideIfDamaged(t.Context(), path, Decode([]byte(content), 1, &into))
		if _, missing := os.Stat(path); (missing != nil) != want.setAside || (err != nil) != want.refused {
			t.Errorf("%q: got error %v, and then %v; want %+v", content, err, missing, want)
		}
	}
}
