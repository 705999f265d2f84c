//go:build e2e

package install_test

import (
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/validate"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const (
	module = "github.com/peer-apiserver/peer-apiserver"
	// buildTime allows for a cold build on a busy machine.
	buildTime = 15 * time.Minute
)

func listen(t *testing.T, address string) {
	listener, err := net.Listen("tcp", address)
	framework.Must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			_ = conn.Close()
		}
	}()
}

// build is like shell, but allows buildTime for the script.
func build(t *testing.T, dir, text string, env ...string) string {
	t.Helper()
	process := framework.Start(t, script(t, dir, text, env...))
	framework.Within(t, buildTime, text, func() error {
		if process.Running() {
			return errors.New("still running")
		}
		return nil
	})
	if code := process.Wait(t); code != 0 {
		t.Fatalf("%s: exit status %d", text, code)
	}
	return process.Log()
}

// The steps share one copy of the checkout, and the README's ports, so they run in turn.
func TestInstallFromAFreshCopy(t *testing.T) {
	t.Parallel()
	repo := framework.TempDir(t)
	// A version that was used before would be found in the module cache.
	version := fmt.Sprint("v0.0.1-e2e.", time.Now().UnixNano())
	shell(t, framework.Root(t), `
tar -c --exclude=./.git --exclude=./.tools --exclude=./.data --exclude=./bin --exclude=./dist . | tar -x -C "$REPO"
cd "$REPO"; git init -q; git add -A; git -c user.name=test -c user.email=test@example.com commit -qm test; git tag "$TAG"`, "REPO="+repo, "TAG="+version)

	t.Run("the README", func(t *testing.T) {
		wantText(t, codeBlock(t, "README.md", "peer-apiserver", "sh"), "make demo ", "make test ")
		build(t, repo, "make demo")
		tryIt(t, repo, framework.Start(t, script(t, repo, "exec make run")))
	})

	t.Run("make dist", func(t *testing.T) {
		build(t, repo, `make dist PLATFORMS=linux/`+runtime.GOARCH+`; cd dist; sha256sum --check SHA256SUMS`)
		checkBinaries(t, version, `mkdir bin; tar -xz -C bin -f "$REPO"/dist/peer-apiserver_*.tar.gz`, "REPO="+repo)
		// test/system installs the packages. Here they only have to hold what their units need.
		for _, name := range []string{"peer-apiserver", "peer-agent", "peer-balancer"} {
			out := shell(t, framework.TempDir(t), `dpkg-deb --extract "$REPO"/dist/${NAME}_*.deb .
usr/bin/$NAME --version; cat usr/lib/systemd/system/$NAME.service usr/lib/sysusers.d/$NAME.conf`, "REPO="+repo, "NAME="+name)
			wantText(t, out, version, "ExecStart=/usr/bin/"+name+" ", "User="+name, "u "+name+" ")
		}
	})

	t.Run("make image", func(t *testing.T) {
		server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
		defer server.Close()
		tag, err := name.NewTag(strings.TrimPrefix(server.URL, "http://") + "/peer-apiserver:test")
		framework.Must(t, err)
		build(t, repo, "make image; make image PUSH=1 IMAGE="+tag.String(), "DOCKER_CONFIG="+framework.TempDir(t))
		saved, err := tarball.ImageFromPath(filepath.Join(repo, "dist", "peer-apiserver-image.tar"), nil)
		framework.Must(t, err)
		framework.Must(t, validate.Image(saved, validate.Fast))
		pushed, err := remote.Image(tag, remote.WithPlatform(v1.Platform{OS: "linux", Architecture: runtime.GOARCH}))
		framework.Must(t, err)
		checkImage(t, pushed, version)
	})

	t.Run("go install", func(t *testing.T) {
		env := []string{
			"GOPROXY=off", "GOPRIVATE=" + module, "GOSUMDB=off",
			"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://" + repo + ".insteadOf", "GIT_CONFIG_VALUE_0=https://" + module,
		}
		defer shell(t, "/", `cd "$(go env GOMODCACHE)"; for entry in `+module+`@$V cache/download/`+module+`/@v/$V.*; do
  if [ -e "$entry" ]; then chmod -R u+w "$entry"; rm -r "$entry"; fi; done`, "V="+version)
		checkBinaries(t, version, `GOBIN=$PWD/bin go install `+module+`/cmd/...@`+version, env...)

		dir := framework.TempDir(t)
		framework.Must(t, os.WriteFile(filepath.Join(dir, "main.go"), []byte(codeBlock(t, "docs/go-clients.md", "Be a peer, and watch the others", "go")), 0o600))
		build(t, dir, `go mod init example.com/client; go mod edit -require `+module+`@`+version+`; go build -mod=mod`, env...)
		server := framework.StartServer(t, framework.ServerOptions{})
		client := framework.Start(t, framework.Command{Path: filepath.Join(dir, "client"), Env: []string{"KUBECONFIG=" + server.Kubeconfig}})
		awaitLog(t, client, "db-1 Ready True Ready")
		client.Signal(t, os.Interrupt)
		if code := client.Wait(t); code != 0 {
			t.Errorf("exit status %d", code)
		}
		wantText(t, server.Kubectl(t, "get", "peerendpoints"), "Released")
	})
}

func awaitLog(t *testing.T, process *framework.Process, text string) {
	t.Helper()
	framework.Within(t, buildTime, text, func() error {
		if strings.Contains(process.Log(), text) {
			return nil
		}
		if !process.Running() {
			t.Fatalf("%s ended before it said %q", process.Name, text)
		}
		return errors.New("not yet said")
	})
}

// tryIt runs the README's tour in dir, against a server that is starting there.
func tryIt(t *testing.T, dir string, server *framework.Process) {
	t.Helper()
	awaitLog(t, server, "export KUBECONFIG=")
	out := build(t, dir, codeBlock(t, "README.md", "Try it", "sh")+"wait $! || true; kubectl get peerendpoints -o name")
	wantText(t, out, "Directory listing", "web-1", "1/1")
}

// checkBinaries runs the script install outside the checkout, and then the README's tour with the programs
// that it put into bin/.
func checkBinaries(t *testing.T, version, install string, env ...string) {
	t.Helper()
	dir := framework.TempDir(t)
	framework.Must(t, os.CopyFS(filepath.Join(dir, "examples", "manifests"), os.DirFS(filepath.Join(framework.Root(t), "examples", "manifests"))))
	build(t, dir, install, env...)
	for _, program := range []string{"peer-apiserver", "peer-agent", "peer-balancer", "kubectl-peering"} {
		wantText(t, shell(t, dir, "bin/"+program+" --version"), version)
	}
	tryIt(t, dir, framework.Start(t, script(t, dir, "exec bin/peer-apiserver --standalone --data-dir .data")))
}

// checkImage runs the entry point with nothing but the image's files.
func checkImage(t *testing.T, image v1.Image, version string) {
	t.Helper()
	config, err := image.ConfigFile()
	framework.Must(t, err)
	if config.Config.User != "65532:65532" {
		t.Errorf("the image runs as %q", config.Config.User)
	}
	files := mutate.Extract(image)
	defer files.Close()
	dir := framework.TempDir(t)
	unpack := exec.Command("tar", "-x", "--no-same-owner", "-C", dir)
	unpack.Stdin = files
	framework.Must(t, unpack.Run())
	wantText(t, shell(t, dir, "test -s etc/ssl/certs/ca-certificates.crt; PATH=$PATH:/usr/sbin chroot . "+config.Config.Entrypoint[0]+" --version"), version)
}
