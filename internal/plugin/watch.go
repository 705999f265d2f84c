package plugin

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"reflect"
	"strings"
	"time"

	"golang.org/x/term"
	"k8s.io/cli-runtime/pkg/printers"
)

const (
	watchInterval = time.Second
	// watchTimeout bounds one reading, so that a frozen server does not hang the watch.
	watchTimeout = 30 * time.Second
	// clearScreen moves the cursor to the top left corner, and erases all that follows it.
	clearScreen = "\x1b[H\x1b[J"
)

// terminal returns the present size of the screen, or zeros if that is unknown.
type terminal func() (columns, rows int)

// terminalOf returns nil unless w is a terminal that takes escape sequences.
func terminalOf(w io.Writer) terminal {
	file, ok := w.(*os.File)
	if !ok || !printers.AllowsColorOutput(w) {
		return nil
	}
	return func() (columns, rows int) {
		columns, rows, _ = term.GetSize(int(file.Fd()))
		return columns, rows
	}
}

// watch shows the status until ctx ends. It polls, because verdicts and connections change without
// any object changing. Only the first reading may fail it: later the server may be restarting.
func (e *env) watch(ctx context.Context, options statusOptions, screen terminal) error {
	var shown display = &stream{env: e, json: options.output == formatJSON}
	if screen != nil && options.output == "" {
		shown = &redrawn{env: e, size: screen}
	}
	for first := true; ; first = false {
		began := time.Now()
		reading, cancel := context.WithTimeout(ctx, watchTimeout)
		read, err := e.readStatus(reading, options.name)
		switch {
		case ctx.Err() != nil:
			err = nil
		case err == nil:
			err = shown.show(reading, read)
		case !first:
			err = shown.warn(fmt.Sprintf("Warning: %v; retrying", err))
		}
		cancel()
		if err != nil {
			return err
		}
		// Rest as long as a good reading took, so that watching a large fleet cannot keep the server busy.
		rest := watchInterval
		if len(read.views) > 0 {
			rest = max(rest, time.Since(began))
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(rest):
		}
	}
}

// display is where a watch goes.
type display interface {
	show(context.Context, statusReading) error
	// warn says that a reading has failed.
	warn(string) error
}

// stream appends the status whenever it changes. The seconds left on a lease do not count as a change.
type stream struct {
	*env
	json bool

	last        statusReport
	lastWarning string
}

func (s *stream) show(ctx context.Context, read statusReading) error {
	current := newStatusReport(read, nil, time.Time{})
	if reflect.DeepEqual(current, s.last) {
		return nil
	}
	s.last, s.lastWarning = current, ""
	report, warnings := s.makeReport(ctx, read)
	for _, warning := range warnings {
		printLine(s.errOut, "%s", warning)
	}
	if s.json {
		return report.writeJSON(s.out, "")
	}
	_, err := fmt.Fprintf(s.out, "--- %s\n%s", report.Time.Format(time.RFC3339), report.text())
	return err
}

func (s *stream) warn(warning string) error {
	if warning != s.lastWarning {
		printLine(s.errOut, "%s", warning)
	}
	// The next good reading is shown even if nothing has changed, to mark the end of the outage.
	s.last, s.lastWarning = statusReport{}, warning
	return nil
}

// redrawn replaces the screen's contents at each reading.
type redrawn struct {
	*env
	size terminal

	last statusReport
}

func (r *redrawn) show(ctx context.Context, read statusReading) error {
	var warnings []string
	r.last, warnings = r.makeReport(ctx, read)
	return r.draw(warnings...)
}

func (r *redrawn) warn(warning string) error { return r.draw(warning) }

func (r *redrawn) draw(warnings ...string) error {
	var text bytes.Buffer
	printLine(&text, "As of %s. Press Ctrl-C to stop.", r.last.Time.Format(time.TimeOnly))
	for _, warning := range warnings {
		printLine(&text, "%s", warning)
	}
	text.WriteByte('\n')
	text.Write(r.last.text())
	columns, rows := r.size()
	_, err := io.WriteString(r.out, clearScreen+fit(text.String(), columns, rows))
	return err
}

// fit cuts text to the lines that a screen can show without scrolling, allowing for those that wrap.
func fit(text string, columns, rows int) string {
	if columns <= 0 || rows <= 0 {
		return text
	}
	// One row is for the cursor, and one for the note of what was cut.
	end, free := 0, rows-2
	for line := range strings.Lines(text) {
		width := len([]rune(line)) - 1
		if free -= max(1, (width+columns-1)/columns); free < 0 {
			return fmt.Sprintf("%s(more lines: %d)\n", text[:end], strings.Count(text[end:], "\n"))
		}
		end += len(line)
	}
	return text
}
