//go:build e2e

// Package helm_test runs the built image on a real Node, with the commands of docs/install.md and docs/backup.md.
package helm_test

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
	"github.com/peer-apiserver/peer-apiserver/test/system/guide"
	"github.com/peer-apiserver/peer-apiserver/test/system/kube"
	"github.com/peer-apiserver/peer-apiserver/test/system/nodeprep"
)

const (
	installPage = "docs/install.md"
	backupPage  = "docs/backup.md"

	// The image that `make image` has built gets the name that the manual uses.
	repository  = "registry.example.com/peer-apiserver"
	currentTag  = "v1"
	releasedTag = "v0"

	namespace  = "peer-system"
	apiService = "v1alpha1.peering.peer-apiserver.io"
)

func TestMain(m *testing.M) { framework.Main(m) }

// operator has a cluster, and a shell whose working directory has the repository's artifacts.
type operator struct {
	*kube.Cluster
	shell guide.Shell
}

func newOperator(t *testing.T) *operator {
	t.Helper()
	o := &operator{Cluster: kube.Start(t, framework.NewHost(t))}
	o.ImportServer(t, repository+":"+currentTag)
	path := []string{filepath.Dir(framework.Tool(t, "helm", "")), filepath.Dir(framework.Tool(t, "kubectl", "")), os.Getenv("PATH")}
	o.shell = guide.Local(t, "KUBECONFIG="+o.Kubeconfig, "PATH="+strings.Join(path, ":"), "REPOSITORY="+framework.Root(t))
	o.run(t, `ln -s "$REPOSITORY/artifacts"`)
	t.Cleanup(func() {
		if t.Failed() {
			out, _ := o.shell.Try("kubectl -n peer-system describe pods; kubectl -n peer-system logs --tail=40 deployment/peer-apiserver")
			t.Log(out)
		}
	})
	return o
}

func (o *operator) run(t *testing.T, script string) string {
	t.Helper()
	out, err := o.shell.Try("set -eo pipefail\n" + script)
	if err != nil {
		t.Fatalf("%s\n%v\n%s", script, err, out)
	}
	return out
}

// follow runs the commands under these headings of a page, and checks what they print.
func (o *operator) follow(t *testing.T, page string, headings ...string) {
	t.Helper()
	for _, heading := range headings {
		reader := guide.Reader{
			Blocks: slices.DeleteFunc(guide.Read(t, page), func(b guide.Block) bool { return b.Heading != heading }),
			Shells: map[string]guide.Shell{"": o.shell},
			// These are the kube-apiserver's name, address, port and version.
			Varying: []string{`kube-apiserver-[\w-]+`, `\d+\.\d+\.\d+\.\d+`, `https=\d+/TCP`, `v1\.\d+\.\d+`, `before-restore-[\w-]+`},
			Repeat:  regexp.MustCompile(`^kubectl get `),
		}
		reader.Through(t, heading)
	}
}

// writeValues writes the manual's first values.yaml, with this image tag.
func (o *operator) writeValues(t *testing.T, tag string) {
	t.Helper()
	values := framework.CodeWith(t, installPage, "# values.yaml\n")
	o.run(t, "cat >values.yaml <<'EOF'\n"+strings.Replace(values, "tag: "+currentTag, "tag: "+tag, 1)+"EOF")
}

func (o *operator) install(t *testing.T, tag string) {
	t.Helper()
	o.writeValues(t, tag)
	o.follow(t, installPage, "2. Install the chart", "3. Check that it answers")
}

// importReleased gives the Node an image of the previous release.
func (o *operator) importReleased(t *testing.T) {
	t.Helper()
	image := nodeprep.Program(t, repository+":"+releasedTag, framework.Released(t, "peer-apiserver"))
	image.Config.User = "65532:65532"
	o.Import(t, image.Save(t))
}
