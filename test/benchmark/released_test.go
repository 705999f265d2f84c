//go:build e2e && benchmark

package benchmark_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

// buildReleased runs in the repository. It exports the commit $1 to $2, adds the fleet, and builds into $3.
const buildReleased = `
git archive "$1" | tar -x -C "$2"
fleet=test/benchmark/fleet
mkdir -p "$2/$fleet/released"
cp $fleet/*.go "$2/$fleet"
cp $fleet/testdata/main.go "$2/$fleet/released"
cp $fleet/testdata/export.go "$2/internal/agent"
go build -C "$2" -trimpath -tags e2e,providerless -o "$3/" ./$fleet/released ./examples/custom-cloud
`

var releasedIsBuilt bool

// build is one version of the programs in a fleet experiment.
type build struct {
	// server has the in-memory cloud linked in.
	server, fleet string
}

func currentBuild(t *testing.T) build {
	return build{server: framework.Build(t, "./examples/custom-cloud"), fleet: framework.Build(t, "./test/benchmark/fleet/current")}
}

func releasedBuild(t *testing.T) build {
	// This also downloads the release's modules, which cannot be done from the tests' network namespace.
	release := filepath.Base(filepath.Dir(framework.Released(t, "peer-agent")))
	dir := filepath.Join(framework.Root(t), "bin", "e2e", release)
	if !releasedIsBuilt {
		framework.Must(t, os.MkdirAll(dir, 0o755))
		cmd := exec.CommandContext(t.Context(), "bash", "-euo", "pipefail", "-c", buildReleased, "build", strings.TrimPrefix(release, "released-"), framework.TempDir(t), dir)
		cmd.Dir = framework.Root(t)
		if output, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("building the released fleet: %v\n%s", err, output)
		}
		releasedIsBuilt = true
	}
	return build{server: filepath.Join(dir, "custom-cloud"), fleet: filepath.Join(dir, "released")}
}
