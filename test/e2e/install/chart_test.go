//go:build e2e

package install_test

import (
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const (
	installPage = "docs/install.md"
	everyValue  = "testdata/every-value.yaml"
)

// commands returns the commands, without their output, that a page prints between a heading and the next.
func commands(t *testing.T, page, heading string) (lines string) {
	t.Helper()
	for line := range strings.Lines(strings.Join(framework.CodeUnder(t, page, heading, "console"), "")) {
		if command, prompted := strings.CutPrefix(line, "$ "); prompted {
			lines += command
		}
	}
	if lines == "" {
		t.Fatalf("%s has no command under %q", page, heading)
	}
	return lines
}

// manualValues returns a file with the values that the manual shows under a heading.
func manualValues(t *testing.T, heading string) string {
	return framework.WriteFile(t, "values.yaml", codeBlock(t, installPage, heading, "yaml"))
}

// helmHome keeps helm away from the user's own settings and caches.
func helmHome(t *testing.T) []string {
	dir := framework.TempDir(t)
	return []string{"HELM_CONFIG_HOME=" + dir, "HELM_CACHE_HOME=" + dir, "HELM_DATA_HOME=" + dir}
}

// helmOnChart runs a command of helm that needs no cluster.
func helmOnChart(t *testing.T, command string, args ...string) (string, error) {
	return framework.Run(framework.Command{
		Path: framework.Tool(t, "helm", ""), Env: append(helmHome(t), "KUBECONFIG=/dev/null"),
		Args: append([]string{command, filepath.Join(framework.Root(t), "artifacts", "chart"), "--namespace", system}, args...),
	}, "")
}

func renderChartText(t *testing.T, args ...string) string {
	t.Helper()
	out, err := helmOnChart(t, "template", args...)
	framework.Must(t, err)
	return out
}

func renderChart(t *testing.T, args ...string) manifests {
	t.Helper()
	return parse(t, renderChartText(t, args...))
}

func TestInstallChartLintsAndRendersTheSameBytesTwice(t *testing.T) {
	t.Parallel()
	for _, args := range [][]string{nil, {"--values", everyValue}} {
		if out, err := helmOnChart(t, "lint", append(args, "--strict")...); err != nil {
			t.Errorf("%v\n%s", err, out)
		}
		if renderChartText(t, args...) != renderChartText(t, append(args, "--is-upgrade")...) {
			t.Errorf("with %q, an install and an upgrade render differently", args)
		}
	}
}

func TestInstallChartUsesEveryValue(t *testing.T) {
	t.Parallel()
	wantText(t, renderChartText(t, "--values", everyValue),
		"image: registry.example.com:5000/peers:v7", "imagePullPolicy: Always", "name: my-registry", "replicas: 3", "kind: PodDisruptionBudget",
		`secretName: "my-etcd"`, `{name: "my-etcd", key: servers}`, "nodePort: 30443", "example.com/internal", "- 198.51.100.0/24",
		"https://192.0.2.50:8443,https://[2001:db8::50]:8443", "clusterDomain: example.internal", "/etc/peer-apiserver/secrets/probe.example.com",
		"--load-balancer-class=example.com/peers", "--handle-unclassed-services", "Region = eu-west-1", "release: my-prometheus", "kind: Certificate",
		"example.com/role", "--allowed-peer-cidrs=192.0.2.0/24", "GOMEMLIMIT", "memory: 1Gi", "priorityClassName: system-node-critical",
		"example.com/pool", "example.com/dedicated", "example.com/rack", "example.com/room", "example.com/owner", "example.com/tier")
	wantText(t, renderChartText(t, "--set=persistence.size=9Gi,persistence.storageClassName=fast,externalAccess.enabled=true,externalAccess.type=NodePort"),
		"storage: 9Gi", `storageClassName: "fast"`, "type: NodePort", "externalTrafficPolicy: Cluster")
}

func TestInstallChartValuesAreInTheManual(t *testing.T) {
	t.Parallel()
	var values map[string]struct{}
	framework.Must(t, yaml.Unmarshal([]byte(regexp.MustCompile(`(?m)^(\w+:).*|^[ #].*`).ReplaceAllString(read(t, "artifacts/chart/values.yaml"), "$1")), &values))
	_, table, _ := strings.Cut(read(t, installPage), "## Values\n")
	for name := range values {
		if !regexp.MustCompile("`" + name + "[`.]").MatchString(table) {
			t.Errorf("the table of values lacks %s", name)
		}
	}
	for _, block := range framework.CodeBlocks(t, installPage) {
		if strings.HasPrefix(block.Text, "# values.yaml\n") {
			renderChart(t, "--values", framework.WriteFile(t, "values.yaml", block.Text))
		}
	}
}

func TestInstallChartRefusesWhatCannotWork(t *testing.T) {
	t.Parallel()
	for args, want := range map[string]string{
		"--namespace=default":                  "add --namespace peer-system",
		"--kube-version=1.29.0":                ">=1.30",
		"--set=replicas=3":                     "set externalEtcd.enabled=true",
		"--set=aws.cloudConfig=x":              "needs aws.enabled=true",
		"--set=replicaCount=3":                 "'replicaCount' not allowed",
		"--set=monitoring.enable=true":         "'enable' not allowed",
		"--set=replicas=many":                  "/replicas",
		"--set=image.repository=peers:v1":      "/image/repository",
		"--set=joinURLs={192.0.2.50:8443}":     "/joinURLs/0",
		"--set=externalAccess.type=ClusterIP":  "/externalAccess/type",
		"--set=persistence.size=5GB":           "/persistence/size",
		"--set=providerConfig.provider[0].a=b": "'provider' not allowed",

		`--set=podLabels.app\.kubernetes\.io/name=x`:                                                "podLabels cannot set",
		"--set=externalAccess.type=NodePort,externalAccess.loadBalancerSourceRanges={192.0.2.0/24}": "a NodePort is open to every source",
	} {
		if _, err := helmOnChart(t, "template", args); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want an error with %q", args, err, want)
		}
	}
}

func TestInstallChartReplacesThePodsWhenAFileChanges(t *testing.T) {
	t.Parallel()
	checksum := func(set string) string {
		return find[appsv1.Deployment](t, renderChart(t, "--values", everyValue, "--set", set), "Deployment").Spec.Template.Annotations["checksum/config"]
	}
	before := checksum("replicas=3")
	for set, want := range map[string]bool{
		"providerConfig.default=records": true, "aws.cloudConfig=[Global]": true, "joinURLs={https://192.0.2.51}": true, "replicas=5": false,
	} {
		if changed := checksum(set) != before; changed != want {
			t.Errorf("%s replaces the pods: %v, want %v", set, changed, want)
		}
	}
}
