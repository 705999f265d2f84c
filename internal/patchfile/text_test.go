package patchfile

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

// model is a Text together with the words that it should hold.
type model struct {
	Text
	words  []string
	random *rand.Rand
}

func newModel(seed uint64, parts int) *model {
	m := &model{random: rand.New(rand.NewPCG(seed, 0))}
	for i := range parts {
		m.words = append(m.words, m.word(300))
		m.Append([]byte("<"))
		m.AppendPart(fmt.Sprint(i), []byte(m.words[i]))
		m.Append([]byte(">"))
	}
	return m
}

func (m *model) word(limit int) string {
	return strings.Repeat(string(rune('a'+m.random.IntN(3))), m.random.IntN(limit))
}

// change replaces a part. Most words fit their room, and some take several blocks.
func (m *model) change() {
	i := m.random.IntN(len(m.words))
	m.words[i] = m.word([]int{200, 200, 200, 3 * blockSize}[m.random.IntN(4)])
	m.Replace(fmt.Sprint(i), []byte(m.words[i]))
}

func (m *model) matches(content []byte) bool {
	return string(bytes.ReplaceAll(content, []byte(" "), nil)) == "<"+strings.Join(m.words, "><")+">"
}

func TestChangesBringAnyEarlierRevisionUpToDate(t *testing.T) {
	for seed := range uint64(20) {
		m := newModel(seed, 1+int(seed))
		earlier := map[int][]byte{0: nil}
		for round := range 30 {
			m.change()
			if !m.matches(m.content) {
				t.Fatalf("seed %d, round %d: the content is %q, want the words %q", seed, round, m.content, m.words)
			}
			for revision, content := range earlier {
				got := make([]byte, len(m.content))
				copy(got, content)
				for offset, blocks := range m.changesSince(revision) {
					copy(got[offset:], blocks)
				}
				if !bytes.Equal(got, m.content) {
					t.Fatalf("seed %d, round %d: revision %d lacks a change", seed, round, revision)
				}
			}
			earlier[m.revision] = slices.Clone(m.content)
		}
	}
}

func TestAPartThatKeepsGrowingSeldomMovesTheOthers(t *testing.T) {
	m, moves := newModel(1, 200), 0
	for size := range 1000 {
		before, written := m.revision, 0
		m.Replace("0", bytes.Repeat([]byte("x"), 10*size))
		for _, blocks := range m.changesSince(before) {
			written += len(blocks)
		}
		if written > 2*blockSize {
			moves++
		}
	}
	if moves == 0 || moves > 15 {
		t.Errorf("%d of 1000 changes took more than two blocks", moves)
	}
}
