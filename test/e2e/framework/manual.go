//go:build e2e

package framework

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// CodeBlock is a fenced block of a Markdown page.
type CodeBlock struct {
	// Heading is the nearest heading above the block, without its # signs.
	Heading string
	// Prose is the text between that heading and the block, without other blocks.
	Prose    string
	Language string
	// Text has lost the indentation that a block has inside a list.
	Text string
}

var headingLine = regexp.MustCompile(`^#+ (.*)`)

// CodeBlocks returns the blocks of a page of the manual, such as "docs/install.md", so that tests run what it prints.
func CodeBlocks(t testing.TB, page string) []CodeBlock {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(Root(t), page))
	Must(t, err)
	blocks, closed := ParseCodeBlocks(string(text))
	if !closed {
		t.Fatalf("the last code block of %s is not closed", page)
	}
	return blocks
}

// ParseCodeBlocks returns the blocks of a page's text, and whether the last one is closed.
func ParseCodeBlocks(page string) (blocks []CodeBlock, closed bool) {
	var heading, prose string
	for lines := strings.Split(page, "\n"); len(lines) > 0; lines = lines[1:] {
		indent, language, fenced := strings.Cut(lines[0], "```")
		if !fenced || strings.TrimSpace(indent) != "" {
			prose += lines[0] + "\n"
			if match := headingLine.FindStringSubmatch(lines[0]); match != nil {
				heading, prose = match[1], ""
			}
			continue
		}
		block := CodeBlock{Heading: heading, Prose: prose, Language: language}
		for lines = lines[1:]; len(lines) > 0 && lines[0] != indent+"```"; lines = lines[1:] {
			block.Text += strings.TrimPrefix(lines[0], indent) + "\n"
		}
		if len(lines) == 0 {
			return blocks, false
		}
		blocks = append(blocks, block)
	}
	return blocks, true
}

// CodeUnder returns a page's blocks in this language between a heading and the next. There is at least one.
func CodeUnder(t testing.TB, page, heading, language string) (texts []string) {
	t.Helper()
	for _, block := range CodeBlocks(t, page) {
		if block.Heading == heading && block.Language == language {
			texts = append(texts, block.Text)
		}
	}
	if len(texts) == 0 {
		t.Fatalf("%s has no %s block under %q", page, language, heading)
	}
	return texts
}

// CodeWith returns a page's first block that has this text.
func CodeWith(t testing.TB, page, text string) string {
	t.Helper()
	for _, block := range CodeBlocks(t, page) {
		if strings.Contains(block.Text, text) {
			return block.Text
		}
	}
	t.Fatalf("%s has no code block with %q", page, text)
	return ""
}
