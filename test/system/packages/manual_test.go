//go:build e2e

package packages

import (
	"fmt"
	"path/filepath"
	"runtime"
	"slices"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
	"github.com/peer-apiserver/peer-apiserver/test/system/guide"
	"github.com/peer-apiserver/peer-apiserver/test/system/machine"
)

func TestBackupAndRestoreAsTheManualSays(t *testing.T) {
	s := newServingSite(t)
	a := s.first
	reader := guide.Reader{
		Blocks: slices.DeleteFunc(guide.Read(t, "docs/backup.md"), func(b guide.Block) bool {
			return b.Heading != "Back up a standalone server" && b.Heading != "Restore a standalone server"
		}),
		Shells: map[string]guide.Shell{"": a}, Varying: []string{`before-restore-\S+`},
	}
	reader.Through(t, "Back up a standalone server")
	a.Run(t, kubectl+"delete lbbinding web")
	if framework.Dial(floatingAddress+":80") == nil {
		t.Fatal("the deleted binding still has its balancer")
	}
	reader.Through(t, "Restore a standalone server")
	awaitTraffic(t, floatingURL, "a")

	// Root can restore too, and onto an empty disk. The other programs go on with their keys.
	a.Run(t, "systemctl stop peer-apiserver; rm -r /var/lib/peer-apiserver; peer-apiserver restore - <backup.tgz; systemctl start peer-apiserver")
	a.Run(t, "systemctl stop app")
	s.awaitPeer(t, "a", "Released")
	a.Run(t, "systemctl start app")
	s.awaitPeer(t, "a", "Ready")
	awaitTraffic(t, floatingURL, "a")
}

func TestBashCompletesEachProgram(t *testing.T) {
	a := machine.NewNetwork(t).Boot(t, "a", "192.0.2.11", debian)
	install(t, a, server, balancer, agent, plugin)
	for _, program := range services {
		// This is what bash does at a Tab. Outside a terminal compopt complains, and that does no harm.
		expect(t, a, fmt.Sprintf(`source /usr/share/bash-completion/bash_completion; __load_completion %s
COMP_WORDS=(%[1]s --enable-s) COMP_CWORD=1 COMP_LINE='%[1]s --enable-s'; COMP_POINT=${#COMP_LINE}
$(complete -p %[1]s | sed 's/.*-F \([^ ]*\).*/\1/') %[1]s --enable-s %[1]s 2>/dev/null
echo "${COMPREPLY[@]}"`, program), "--enable-service")
	}
	expect(t, a, "kubectl __complete peering inv 2>/dev/null | head -n 1 | cut -f 1", "invite")
}

func TestEnableServiceWorksFromTheArchive(t *testing.T) {
	archives, err := filepath.Glob(filepath.Join(framework.Root(t), "dist", "peer-apiserver_*_linux_"+runtime.GOARCH+".tar.gz"))
	if err != nil || len(archives) != 1 {
		t.Fatalf("dist/ must have one archive for this machine, and has %q; run `make dist`", archives)
	}
	s, image := newSite(t), debian
	image.NspawnArgs = []string{"--bind-ro=" + archives[0] + ":/root/archive.tar.gz"}
	b := s.Boot(t, "b", "192.0.2.12", image)
	b.Run(t, "tar -xf archive.tar.gz\n"+framework.CodeUnder(t, packagesPage, "Without packages", "sh")[0])
	s.joinPeer(t, b)
}
