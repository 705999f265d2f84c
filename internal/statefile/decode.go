package statefile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
)

var errLaterVersion = errors.New("a later release wrote it")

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
