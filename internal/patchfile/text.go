package patchfile

import (
	"bytes"
	"iter"
	"slices"
)

// blockSize is the unit in which changes are tracked and written.
const blockSize = 4096

// Text is the content of a file, with named parts that can be replaced. Spaces follow
// each part, so that it can grow without moving the others. The zero value is empty.
type Text struct {
	content []byte
	parts   map[string]*part
	// revision counts the changes, and changedAt has the revision of each block's last change.
	revision  int
	changedAt []int
}

// part is a place in the content. Of its room, the first used bytes are text and the rest are spaces.
type part struct{ start, used, room int }

// roomFor grows with the size, so that a part that keeps growing seldom needs more.
func roomFor(size int) int { return size + size/4 + 256 }

func spaces(count int) []byte { return bytes.Repeat([]byte{' '}, count) }

// Append adds text that never changes.
func (t *Text) Append(text []byte) {
	t.content = append(t.content, text...)
	t.touch(len(t.content)-len(text), len(t.content))
}

// AppendPart adds a part under a new name.
func (t *Text) AppendPart(name string, text []byte) {
	if t.parts == nil {
		t.parts = map[string]*part{}
	}
	p := &part{start: len(t.content), used: len(text), room: roomFor(len(text))}
	t.parts[name] = p
	t.Append(text)
	t.Append(spaces(p.room - p.used))
}

// Replace changes the text of a part, which must exist.
func (t *Text) Replace(name string, text []byte) {
	p := t.parts[name]
	if len(text) > p.room {
		t.widen(p, roomFor(len(text)))
	}
	t.overwrite(p.start, text)
	t.overwrite(p.start+len(text), spaces(max(0, p.used-len(text))))
	p.used = len(text)
}

// widen gives a part more room, which moves all that follows it.
func (t *Text) widen(p *part, room int) {
	end, added := p.start+p.room, room-p.room
	t.content, p.room = slices.Insert(t.content, end, spaces(added)...), room
	for _, other := range t.parts {
		if other.start >= end {
			other.start += added
		}
	}
	t.touch(end, len(t.content))
}

// overwrite touches only the blocks that differ.
func (t *Text) overwrite(at int, text []byte) {
	for len(text) > 0 {
		size := min(len(text), blockSize-at%blockSize)
		if old := t.content[at : at+size]; !bytes.Equal(old, text[:size]) {
			copy(old, text)
			t.touch(at, at+size)
		}
		at, text = at+size, text[size:]
	}
}

// touch records a change to a range of bytes.
func (t *Text) touch(start, end int) {
	t.revision++
	for block := start / blockSize; block*blockSize < end; block++ {
		if block == len(t.changedAt) {
			t.changedAt = append(t.changedAt, 0)
		}
		t.changedAt[block] = t.revision
	}
}

// changesSince yields the offset and content of each run of blocks that has changed after a revision.
func (t *Text) changesSince(revision int) iter.Seq2[int, []byte] {
	return func(yield func(int, []byte) bool) {
		for block := 0; block < len(t.changedAt); block++ {
			start := block * blockSize
			for block < len(t.changedAt) && t.changedAt[block] > revision {
				block++
			}
			if end := min(block*blockSize, len(t.content)); start < end && !yield(start, t.content[start:end]) {
				return
			}
		}
	}
}
