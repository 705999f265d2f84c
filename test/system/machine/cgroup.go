//go:build e2e

package machine

import (
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

var ownCgroup = regexp.MustCompile(`(?m)^0::(.*)$`)

// newCgroup makes an empty cgroup (v2) below the test's own. A machine sees it as the root of the hierarchy,
// so its systemd cannot reach any other.
func newCgroup(t testing.TB) string {
	t.Helper()
	mount := "/sys/fs/cgroup"
	if _, err := os.Stat(mount + "/unified"); err == nil {
		mount += "/unified"
	}
	memberships, err := os.ReadFile("/proc/self/cgroup")
	framework.Must(t, err)
	own := ownCgroup.FindSubmatch(memberships)
	if own == nil {
		t.Fatal("machines need cgroup v2, and it is not mounted")
	}
	dir, err := os.MkdirTemp(filepath.Join(mount, string(own[1])), "peer-e2e-")
	framework.Must(t, err)
	return dir
}
