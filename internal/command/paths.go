package command

import (
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/peer-apiserver/peer-apiserver/internal/atomicfile"
)

// checkDirectory refuses "" and "-" as the value of a flag that names a directory.
func checkDirectory(flag, path string) error {
	switch path {
	case "":
		return fmt.Errorf("%s is empty, and must name a directory", flag)
	case "-":
		return fmt.Errorf("%s must name a directory, so it cannot be standard input or output; for a directory called -, write ./-", flag)
	}
	return nil
}

// writeOutput sends what fill writes to a file, or with "-" to stdout. The output has
// private keys, so a new file gets mode 0600. If fill fails, an existing file is untouched.
func writeOutput(path string, stdout io.Writer, fill func(io.Writer) error) error {
	if path == "-" {
		return fill(stdout)
	}
	var err error
	// Replacing a path such as /dev/stdout would remove it, and write nothing to it.
	switch info, statErr := os.Stat(path); {
	case statErr == nil && isOpenAs(info, os.Stdout):
		err = fill(stdout)
	case statErr == nil && !info.Mode().IsRegular():
		err = writeInPlace(path, fill)
	default:
		err = atomicfile.Stream(path, 0o600, fill)
	}
	if err != nil {
		return fmt.Errorf("cannot write %s: %w", path, err)
	}
	return nil
}

func isOpenAs(info os.FileInfo, file *os.File) bool {
	open, err := file.Stat()
	return err == nil && os.SameFile(info, open)
}

func writeInPlace(path string, fill func(io.Writer) error) error {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	return errors.Join(fill(file), file.Close())
}
