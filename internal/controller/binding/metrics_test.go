package binding

import (
	"errors"
	"testing"

	"k8s.io/component-base/metrics"
	"k8s.io/component-base/metrics/testutil"

	providerconfig "github.com/peer-apiserver/peer-apiserver/internal/provider/config"
)

func TestOnlyOptionalCallsMayBeUnsupported(t *testing.T) {
	m := NewMetrics(metrics.NewKubeRegistry().MustRegister, nil)
	for verb, result := range map[string]string{"list": "success", "connected": "success", "report": "success", "ensure": "error"} {
		m.observeCall("plugin", providerconfig.Verb(verb), errors.ErrUnsupported, 0)
		if count, err := testutil.GetCounterMetricValue(m.calls.WithLabelValues("plugin", verb, result)); err != nil || count != 1 {
			t.Errorf("%s was counted as %s %v times: %v", verb, result, count, err)
		}
	}
}
