//go:build e2e

package install_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const (
	monitoring = "artifacts/components/monitoring/"
	// hostMetrics begins the names of the metrics that a server has only with a remote provider.
	hostMetrics = "peer_apiserver_balancer_host_"
)

func TestInstallAlertsFireWhenTheyShould(t *testing.T) {
	t.Parallel()
	dir := framework.TempDir(t)
	write := func(name string, data []byte) { framework.Must(t, os.WriteFile(filepath.Join(dir, name), data, 0o600)) }
	rules, err := json.Marshal(parse(t, read(t, monitoring+"alerts.yaml"))[0].Object["spec"])
	framework.Must(t, err)
	write("rules.yaml", rules)
	write("test.yaml", []byte(read(t, monitoring+"alerts_test.yaml")))
	for _, alert := range regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(read(t, monitoring+"alerts.yaml"), -1) {
		wantText(t, read(t, monitoring+"alerts_test.yaml"), "alertname: "+alert[1])
	}

	// Wrap the dashboard's queries in recording rules, so that promtool checks them too.
	queries := "groups:\n- name: dashboard\n  rules:\n"
	for i, query := range dashboardQueries(t) {
		queries += fmt.Sprintf("  - {record: query%d, expr: %q}\n", i, regexp.MustCompile(`\$__\w+`).ReplaceAllString(query, "5m"))
	}
	write("dashboard.yaml", []byte(queries))
	shell(t, dir, `"$PROMTOOL" check rules rules.yaml dashboard.yaml && "$PROMTOOL" test rules test.yaml >&2`, "PROMTOOL="+framework.Tool(t, "promtool", ""))
}

func dashboardQueries(t *testing.T) (queries []string) {
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	framework.Must(t, json.Unmarshal([]byte(read(t, monitoring+"dashboard.json")), &dashboard))
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, target.Expr)
		}
	}
	return queries
}

// checkMonitoring scrapes as the ServiceMonitor does, and checks that every metric used by the alerts and the
// dashboard is served.
func (c cluster) checkMonitoring(t *testing.T, server pod) {
	c.Apply(t, parse(t, read(t, monitoring+"scrape.yaml")).builtIn().text(t))
	prometheus := server.direct(t, c.ServiceAccount(t, system, "peer-apiserver-metrics").Config, server.servingCA())
	var served string
	framework.Eventually(t, "the host to honour the new role", func() (err error) {
		served, err = prometheus.Raw(t.Context(), "/metrics")
		return err
	})
	// TestInstallMetricsOfABalancerHostAndOfCertificates and TestClusterNamesAReplicaThatDiffers check the rest.
	checkServed(t, served, func(name string) bool { return !needsBalancerHosts(name) && name != "peer_apiserver_replica_differs" })
	checkDocumented(t, served)
}

// needsBalancerHosts tells the metrics that a server has only with a remote provider, or with a pool.
func needsBalancerHosts(metric string) bool {
	return strings.HasPrefix(metric, hostMetrics) || strings.Contains(metric, "_pool_") || strings.Contains(metric, "_address")
}

// checkServed checks that a scrape has the expected ones among the metrics that the alerts and the dashboard use.
func checkServed(t *testing.T, served string, expected func(name string) bool) {
	t.Helper()
	// A metric is a word with an underscore that is neither a function nor one of Grafana's variables.
	names := regexp.MustCompile(`[$]?\w+_\w+\(?`)
	text := fmt.Sprint(regexp.MustCompile(`expr: .*`).FindAllString(read(t, monitoring+"alerts.yaml"), -1), dashboardQueries(t))
	checked := 0
	for _, name := range names.FindAllString(text, -1) {
		if name[0] == '$' || name[len(name)-1] == '(' {
			continue
		}
		if checked++; expected(name) && !regexp.MustCompile(`(?m)^`+name+`[ {]`).MatchString(served) {
			t.Errorf("%s is not served", name)
		}
	}
	if checked < 10 {
		t.Errorf("only %d metrics were found to check", checked)
	}
}

func checkDocumented(t *testing.T, served string) {
	t.Helper()
	for _, name := range regexp.MustCompile(`(?m)^# TYPE (peer_\w+)`).FindAllStringSubmatch(served, -1) {
		wantText(t, read(t, "docs/operations.md"), "`"+name[1]+"`")
	}
}
