package haproxy

import (
	"cmp"
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"

	"k8s.io/apimachinery/pkg/util/version"
)

// findBinary returns the absolute path of a recent enough HAProxy.
func findBinary(binary string) (string, error) {
	path, err := exec.LookPath(cmp.Or(binary, "haproxy"))
	if err != nil && binary == "" {
		// Packages put it where an unprivileged user's PATH does not look.
		path, err = exec.LookPath("/usr/sbin/haproxy")
	}
	if err != nil {
		return "", fmt.Errorf("HAProxy 2.6 or later is needed; install it, or configure its path: %w", err)
	}
	if path, err = filepath.Abs(path); err != nil {
		return "", err
	}
	ctx, cancel := context.WithTimeout(context.Background(), loadTimeout)
	defer cancel()
	banner, err := exec.CommandContext(ctx, path, "-v").Output()
	if err != nil {
		return "", fmt.Errorf("run %s -v: %w", path, err)
	}
	if err := checkVersion(string(banner)); err != nil {
		return "", fmt.Errorf("%s: %w", path, err)
	}
	return path, nil
}

func checkVersion(banner string) error {
	found, err := version.ParseGeneric(wordAfter(banner, "Proxy version "))
	if err != nil || found.LessThan(version.MajorMinor(2, 6)) {
		first, _, _ := strings.Cut(banner, "\n")
		return fmt.Errorf("HAProxy 2.6 or later is needed, and this is %.100q", first)
	}
	return nil
}
