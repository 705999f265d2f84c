package haproxy

import (
	"fmt"
	"net/netip"
	"strings"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// Observe counts the connections in old workers too. The totals are the current worker's.
func (d *driver) Observe(b *balancer) ([]hostlb.Observation, error) {
	all, err := d.observe(b)
	if err != nil {
		return nil, fmt.Errorf("ask HAProxy about its servers: %w", err)
	}
	return all, nil
}

func (d *driver) observe(b *balancer) ([]hostlb.Observation, error) {
	if b.runsChecks() {
		live, err := d.process.servers(b)
		if err != nil {
			return nil, err
		}
		d.record(b, live)
	}
	stats := make(map[serverKey]statRow, len(b.slots))
	if b.Parked == nil {
		rows, err := d.process.stats(b, statServers)
		if err != nil {
			return nil, err
		}
		for _, row := range rows {
			stats[row.key] = row
		}
	}
	if err := d.oldWorkers.refresh(b); err != nil {
		return nil, err
	}

	all, known := make([]hostlb.Observation, len(b.slots)), d.verdicts[b.ID].servers
	for i, s := range b.slots {
		row := stats[s.key]
		if b.Spec.FailsOpen() {
			row.add(stats[s.key.twin()])
		}
		all[i] = hostlb.Observation{ServerID: s.ServerID, Open: row.open + d.oldWorkers.count(s.key), Totals: row.totals}
		switch v := known[s.key]; {
		case s.State == hostlb.Unlisted:
		case b.Spec.HealthCheck == nil:
			all[i].Check = v1alpha1.CheckUnchecked
		case b.Parked != nil:
			all[i].Check = v1alpha1.CheckPending
		case v.CheckVerdict == v1alpha1.CheckFailing:
			if standIn, ok := stats[s.standIn]; ok {
				row = standIn
			}
			if reason, exact := b.check.explain(row); exact || v.message == "" {
				v.message = fmt.Sprintf("%s: %s", netip.AddrPortFrom(s.Target.Addr(), s.CheckPort), reason)
				known[s.key] = v
			}
			fallthrough
		default:
			all[i].Check, all[i].Message = v.CheckVerdict, v.message
		}
	}
	return all, nil
}

// connectErrors are the causes of a failed connection that are passed on, in our own words.
var connectErrors = []string{"connection refused", "connection reset by peer", "no route to host", "network is unreachable", "permission denied"}

// explain says why a server's check fails, without quoting the server. It is not exact if HAProxy has dropped the details.
func (c *healthCheck) explain(row statRow) (reason string, exact bool) {
	status, inProgress := strings.CutPrefix(row.checkStatus, "* ")
	switch status {
	case "L4CON", "SOCKERR":
		for _, cause := range connectErrors {
			if strings.Contains(strings.ToLower(row.checkDetails), cause) {
				return cause, true
			}
		}
		return "the connection failed", row.checkDetails != ""
	case "L4TOUT", "L6TOUT":
		return fmt.Sprintf("no answer within %ds", c.timeoutSeconds), true
	case "L6RSP":
		return "the TLS handshake failed, or the certificate does not match caBundle and serverName", true
	case "L7TOUT":
		return fmt.Sprintf("no %s within %ds", c.wanted, c.timeoutSeconds), true
	case "L7RSP":
		return "no " + c.wanted, true
	case "L7STS":
		if row.checkCode == 0 || inProgress {
			return "the HTTP status is not from 200 to 399", false
		}
		return fmt.Sprint("HTTP status ", row.checkCode), true
	}
	return "it has not passed since it failed", false
}
