//go:build e2e

package nodeprep

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// CgroupRoot is where the hierarchies are mounted.
const CgroupRoot = "/sys/fs/cgroup"

// Cgroup is the node's part of one cgroup hierarchy.
type Cgroup struct {
	// Dir is its directory on the machine.
	Dir string
	// The rest says how to mount it on the node.
	FSType, Options, MountPoint string
}

// Cgroups makes a cgroup in each hierarchy, and removes it with its children when the test ends.
func Cgroups(t testing.TB) []Cgroup {
	t.Helper()
	mounts, err := os.ReadFile("/proc/self/mounts")
	framework.Must(t, err)
	var groups []Cgroup
	for line := range strings.Lines(string(mounts)) {
		fields := strings.Fields(line)
		group := Cgroup{MountPoint: fields[1], FSType: fields[2], Options: fields[3]}
		if !strings.HasPrefix(group.FSType, "cgroup") || !strings.HasPrefix(group.MountPoint, CgroupRoot) {
			continue
		}
		parent := group.parent(t)
		group.Dir, err = os.MkdirTemp(parent, "peer-e2e-")
		framework.Must(t, err)
		t.Cleanup(func() { RemoveCgroup(t, group.Dir) })
		// A new cpuset of cgroup v1 has no CPUs and no memory, so it takes no process.
		if slices.Contains(strings.Split(group.Options, ","), "cpuset") {
			for _, file := range []string{"cpuset.cpus", "cpuset.mems"} {
				value, err := os.ReadFile(filepath.Join(parent, file))
				framework.Must(t, err)
				framework.Must(t, os.WriteFile(filepath.Join(group.Dir, file), value, 0o600))
			}
		}
		groups = append(groups, group)
	}
	return groups
}

// parent returns the directory of the tests' own cgroup in g's hierarchy, so that its limits cover the node.
func (g Cgroup) parent(t testing.TB) string {
	t.Helper()
	own, err := os.ReadFile("/proc/self/cgroup")
	framework.Must(t, err)
	for line := range strings.Lines(string(own)) {
		// A line reads "4:cpu,cpuacct:/path". That of cgroup v2 names no controller.
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		controller, _, _ := strings.Cut(fields[1], ",")
		if slices.Contains(strings.Split(g.Options, ","), controller) || controller == "" && g.FSType == "cgroup2" {
			return filepath.Join(g.MountPoint, fields[2])
		}
	}
	t.Fatalf("the tests are in no cgroup of %s", g.MountPoint)
	return ""
}

// RemoveCgroup removes a cgroup and those below it, once their processes have ended.
func RemoveCgroup(t testing.TB, root string) {
	t.Helper()
	framework.Eventually(t, "the cgroup's processes to end", func() error { return removeDirs(root) })
}

func removeDirs(root string) error {
	var dirs []string
	err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			dirs = append(dirs, path)
		}
		return err
	})
	if err != nil {
		return err
	}
	for _, dir := range slices.Backward(dirs) {
		if err := os.Remove(dir); err != nil {
			return err
		}
	}
	return nil
}
