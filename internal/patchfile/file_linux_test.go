package patchfile

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, path string) []byte {
	t.Helper()
	content, err := os.ReadFile(path)
	must(t, err)
	return content
}

// bytesWritten counts all that this process has written.
func bytesWritten(t *testing.T) (count int) {
	t.Helper()
	var ignored int
	_, err := fmt.Sscanf(string(read(t, "/proc/self/io")), "rchar: %d\nwchar: %d", &ignored, &count)
	must(t, err)
	return count
}

// saved returns a file that has a spare.
func saved(t *testing.T, m *model) *File {
	t.Helper()
	f := New(filepath.Join(t.TempDir(), "file"), &m.Text)
	for _, word := range []string{"x", "y"} {
		m.words[0] = word
		m.Replace("0", []byte(word))
		must(t, Save(f))
	}
	return f
}

func TestASaveWritesOnlyTheLastTwoChanges(t *testing.T) {
	m := newModel(1, 2000)
	f := saved(t, m)
	for _, name := range []string{"1999", "700", "3", "700"} {
		before := bytesWritten(t)
		m.Replace(name, fmt.Append(nil, m.revision))
		must(t, Save(f))
		if written := bytesWritten(t) - before; written > 5*blockSize {
			t.Errorf("a change to part %s wrote %d bytes of %d", name, written, len(m.content))
		}
		if !bytes.Equal(read(t, f.path), m.content) {
			t.Fatalf("the file is wrong after a change to part %s", name)
		}
	}
	before := f.current
	m.Replace("0", []byte(m.words[0]))
	if must(t, Save(f)); !before.isAt(f.path) {
		t.Error("a save of no change replaced the file")
	}
}

func TestASaveIsRightWhateverHappenedToTheFiles(t *testing.T) {
	for seed := range uint64(4) {
		m := newModel(seed, 30)
		f := saved(t, m)
		for round := range 40 {
			path := []string{f.path, f.path + spareSuffix}[m.random.IntN(2)]
			switch m.random.IntN(10) {
			case 0:
				must(t, os.RemoveAll(path))
			case 1:
				must(t, os.WriteFile(path, []byte("an edit"), 0o600))
			case 2:
				// This edit keeps the size. Its time is set because the clock of files is coarse.
				must(t, errors.Join(os.WriteFile(path, make([]byte, len(m.content)), 0o600), os.Chtimes(path, time.Time{}, time.Unix(1, 0))))
			case 3:
				// A crash left half a spare, and a new process takes over.
				must(t, os.WriteFile(f.path+spareSuffix, m.content[:len(m.content)/2], 0o600))
				f = New(f.path, &m.Text)
			}
			for range m.random.IntN(3) {
				m.change()
			}
			if must(t, Save(f)); !m.matches(read(t, f.path)) {
				t.Fatalf("seed %d, round %d: the file is wrong", seed, round)
			}
		}
	}
}

func TestAReaderAndAHardLinkKeepTheirContent(t *testing.T) {
	m := newModel(1, 30)
	f := saved(t, m)
	keepSaving := func() {
		for range 4 {
			m.change()
			must(t, Save(f))
		}
	}

	want := slices.Clone(m.content)
	reader, err := os.Open(f.path)
	must(t, err)
	defer reader.Close()
	keepSaving()
	if got, err := io.ReadAll(reader); err != nil || !bytes.Equal(got, want) {
		t.Errorf("the content changed under a reader (error %v)", err)
	}

	want = slices.Clone(m.content)
	must(t, os.Link(f.path, f.path+".backup"))
	keepSaving()
	if !bytes.Equal(read(t, f.path+".backup"), want) {
		t.Error("the content changed under a hard link")
	}
}

func TestReadersNeverSeeHalfASave(t *testing.T) {
	var text Text
	text.AppendPart("all", bytes.Repeat([]byte("a"), 8*blockSize))
	f := New(filepath.Join(t.TempDir(), "file"), &text)
	must(t, Save(f))
	ctx, stop := context.WithCancel(t.Context())
	var readers sync.WaitGroup
	defer readers.Wait()
	defer stop()
	readers.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(100 * time.Microsecond) {
			if content, err := os.ReadFile(f.path); err != nil || bytes.Count(content, content[:min(1, len(content))]) != 8*blockSize {
				t.Errorf("a reader got a mixed file of %d bytes, or error %v", len(content), err)
			}
			// A backup of the directory opens the spare too, and may have to wait for it.
			_, _ = os.ReadFile(f.path + spareSuffix)
		}
	})
	for round := range 100 {
		text.Replace("all", bytes.Repeat([]byte{byte('a' + round%26)}, 8*blockSize))
		must(t, Save(f))
	}
}

func TestAFailedSaveLeavesTheFileAsItWas(t *testing.T) {
	m := newModel(1, 30)
	f := saved(t, m)
	want, spare := slices.Clone(m.content), f.path+spareSuffix
	must(t, errors.Join(os.Remove(spare), os.MkdirAll(filepath.Join(spare, "obstacle"), 0o700)))
	m.change()
	if err := Save(f); err == nil || !bytes.Equal(read(t, f.path), want) {
		t.Fatalf("a save with no place for its spare gave error %v, or changed the file", err)
	}
	must(t, os.RemoveAll(spare))
	if must(t, Save(f)); !m.matches(read(t, f.path)) {
		t.Error("the next save left the file wrong")
	}
}
