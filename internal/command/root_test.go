package command

import (
	"bytes"
	"strings"
	"testing"

	"github.com/spf13/pflag"
	logsapi "k8s.io/component-base/logs/api/v1"
)

func execute(t *testing.T, args ...string) (string, error) {
	t.Helper()
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	logsapi.ReapplyHandling = logsapi.ReapplyHandlingIgnoreUnchanged
	var out bytes.Buffer
	root := New()
	root.SetArgs(args)
	root.SetOut(&out)
	err := root.ExecuteContext(t.Context())
	return out.String(), err
}

func TestAllBadFlagsAreReportedAtOnce(t *testing.T) {
	_, err := execute(t, "--standalone", "--data-dir", t.TempDir(), "--no-such", "value", "--resync-period=soon", "--secure-port=70000",
		"--allowed-peer-cidrs=10.0.0.1", "--kubeconfig=x", "--probe-client-key-file=k", "--cloud-provider=nimbus", "-Z",
		"--runtime-config=peering.peer-apiserver.io/v1alpha1/peerendpoints=false", "--load-balancer-class=x", "stray")
	want := []string{
		"unknown flag: --no-such", "'Z'", `"soon" for "--resync-period"`, "--secure-port 70000", `"10.0.0.1" is not a network`,
		"--kubeconfig needs a host", "--probe-client-cert-file must be given", "--cloud-provider nimbus", "cannot turn peerendpoints off",
		"--load-balancer-class needs a host", `"stray"`,
	}
	if err == nil {
		t.Fatal("the server ran")
	}
	for _, part := range want {
		if !strings.Contains(err.Error(), part) {
			t.Errorf("the error lacks %q", part)
		}
	}
	if lines := strings.Split(err.Error(), "\n"); len(lines) != len(want) {
		t.Errorf("got %d errors for %d mistakes:\n%v", len(lines), len(want), err)
	}
}

func TestWithNoFlagsTheWaysToRunAreGiven(t *testing.T) {
	if _, err := execute(t); err == nil || !strings.Contains(err.Error(), "give --kubeconfig, run in a pod, or use --standalone") {
		t.Errorf("got %v", err)
	}
}

func TestHelpAndVersionStartNothing(t *testing.T) {
	for args, want := range map[string]string{"--version": "peer-apiserver v", "-h": "Balancers flags:", "help": "restore", "issue peer -h": "--labels"} {
		if out, err := execute(t, strings.Fields(args)...); err != nil || !strings.Contains(out, want) {
			t.Errorf("%s: got %.200q, %v", args, out, err)
		}
	}
}

func FuzzParseAllAgreesWithPflag(f *testing.F) {
	f.Add("--n 1 --x -yb --s=a -- --z")
	f.Add("--s --x --x")
	f.Fuzz(func(t *testing.T, line string) {
		flags := func() *pflag.FlagSet {
			set := pflag.NewFlagSet("", pflag.ContinueOnError)
			set.Int("n", 0, "")
			set.String("s", "", "")
			set.BoolP("bool", "b", false, "")
			set.BoolP("help", "h", false, "")
			return set
		}
		plain := flags()
		good := plain.Parse(strings.Fields(line)) == nil && plain.NArg() == 0
		if errs := parseAll(flags(), strings.Fields(line)); good != (len(errs) == 0) {
			t.Errorf("%q: got %v", line, errs)
		}
	})
}
