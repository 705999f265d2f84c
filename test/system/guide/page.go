//go:build e2e

// Package guide runs the commands of a page in docs/guides as they are printed, and checks what they print.
//
// A page follows these conventions:
//
//   - Commands are in ```console blocks, each after the prompt "$ ". A command goes on after a line that ends
//     in a backslash, and to the end of a here-document. The lines up to the next prompt are its output.
//   - The text before a block names its machines in bold, as in "On **db1**" or "on **db2** and **db3**". The
//     last such phrase under the same heading counts. Each machine runs the whole block in turn.
//   - Exported variables and the working directory last from one command to the next on the same machine.
//   - Output is compared line by line, whatever the indentation and the width of the columns. An age, such as
//     5s or 2m10s, matches any age. If the page shows no output for a command, any output passes.
//   - In output, "..." stands for any text in a line, and on a line of its own for any number of lines.
//   - A word that ends in "...", such as pa1.peer.default.eyJ..., is a shortened value. Where a later command
//     has the same word, it gets the value that was really printed.
package guide

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// Block is one console block of a page.
type Block struct {
	// Heading is the nearest heading above the block, without its # signs.
	Heading string
	// Machines is empty if the text names none.
	Machines []string
	Commands []Command
}

// Command is what follows a prompt, with the output that the page shows for it.
type Command struct {
	Text   string
	Output []string
}

var (
	onMachines   = regexp.MustCompile(`\b[Oo]n((?:,?\s+(?:and\s+)?\*\*[\w.-]+\*\*)+)`)
	boldName     = regexp.MustCompile(`\*\*([\w.-]+)\*\*`)
	hereDocument = regexp.MustCompile(`(?:^|[^<])<<\s*['"]?(\w+)`)
)

// Read returns the console blocks of a page, such as "docs/guides/postgresql.md".
func Read(t testing.TB, page string) []Block {
	t.Helper()
	blocks, err := parse(framework.CodeBlocks(t, page))
	if err != nil {
		t.Fatalf("%s: %v", page, err)
	}
	return blocks
}

func parse(code []framework.CodeBlock) ([]Block, error) {
	var blocks []Block
	for _, block := range code {
		if block.Language != "console" {
			continue
		}
		commands, err := parseCommands(strings.Split(strings.TrimSuffix(block.Text, "\n"), "\n"))
		if err != nil {
			return nil, fmt.Errorf("under %q: %w", block.Heading, err)
		}
		blocks = append(blocks, Block{Heading: block.Heading, Machines: lastMachines(block.Prose), Commands: commands})
	}
	return blocks, nil
}

func parseCommands(lines []string) ([]Command, error) {
	var commands []Command
	for ; len(lines) > 0; lines = lines[1:] {
		text, prompted := strings.CutPrefix(lines[0], "$ ")
		if !prompted {
			if len(commands) == 0 {
				return nil, fmt.Errorf("%q has no prompt", text)
			}
			last := &commands[len(commands)-1]
			last.Output = append(last.Output, text)
			continue
		}
		for unfinished(text) {
			if lines = lines[1:]; len(lines) == 0 {
				return nil, fmt.Errorf("the block ends in the middle of %q", text)
			}
			text += "\n" + lines[0]
		}
		commands = append(commands, Command{Text: text})
	}
	return commands, nil
}

func unfinished(command string) bool {
	if match := hereDocument.FindStringSubmatch(command); match != nil {
		return !strings.HasSuffix(command, "\n"+match[1])
	}
	return strings.HasSuffix(command, `\`)
}

func lastMachines(prose string) (names []string) {
	phrases := onMachines.FindAllString(prose, -1)
	if len(phrases) == 0 {
		return nil
	}
	for _, match := range boldName.FindAllStringSubmatch(phrases[len(phrases)-1], -1) {
		names = append(names, match[1])
	}
	return names
}
