package statefile

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
)

var errLaterVersion = errors.New("a later release wrote it")

// Load decodes a state file and, if validate is not nil, checks it. It returns the zero value for a
// file that is missing, and for a damaged one, which it sets aside.
func Load[T any](ctx context.Context, files *Tracker, path string, version int, validate func(*T) error) (T, error) {
	var stored, none T
	content, err := os.ReadFile(path)
	if err == nil {
		err = Decode(content, version, &stored)
	}
	if err == nil && validate != nil {
		err = validate(&stored)
	}
	if err == nil {
		return stored, nil
	}
	if err := files.SetAsideIfDamaged(ctx, path, err); err != nil {
		return none, fmt.Errorf("read %s: %w", path, err)
	}
	return none, nil
}

// Decode reads a JSON state file, whose field "version" must have the given value.
func Decode[T any](content []byte, version int, into *T) error {
	content = bytes.TrimPrefix(content, []byte("\ufeff"))
	// The version is read first, since a later one may give the rest another shape.
	var header struct {
		Version int `json:"version"`
	}
	switch err := json.Unmarshal(content, &header); {
	case err != nil:
		return err
	case header.Version > version:
		return fmt.Errorf("%w: it has version %d, and this release reads version %d", errLaterVersion, header.Version, version)
	case header.Version != version:
		return errors.New("it has no version")
	}
	return json.Unmarshal(content, into)
}
