//go:build e2e

package framework

import (
	"bytes"
	"encoding/json"
	"testing"

	auditv1 "k8s.io/apiserver/pkg/apis/audit/v1"
)

// AuditPolicy logs the metadata of every request.
const AuditPolicy = `{"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": [{"level": "Metadata"}]}`

// ReadAuditLog returns the complete events in an API server's audit log.
func ReadAuditLog(t testing.TB, file string) []auditv1.Event {
	t.Helper()
	var events []auditv1.Event
	for line := range bytes.Lines(readFile(t, file)) {
		if !bytes.HasSuffix(line, []byte("\n")) {
			break
		}
		var event auditv1.Event
		Must(t, json.Unmarshal(line, &event))
		events = append(events, event)
	}
	return events
}
