package targets

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/util/intstr"
)

func TestAPortIsANameOrANumber(t *testing.T) {
	for query, want := range map[string]*intstr.IntOrString{
		"":                     nil,
		"port=metrics":         new(intstr.FromString("metrics")),
		"port=9100&timeout=5s": new(intstr.FromInt32(9100)),
	} {
		got, err := parsePort(query)
		if diff := cmp.Diff(want, got); err != nil || diff != "" {
			t.Errorf("%q: %v %s", query, err, diff)
		}
	}
}

func TestABadQueryIsExplained(t *testing.T) {
	for query, want := range map[string]string{
		"port=":           `port is ""`,
		"port=0":          `port is "0"`,
		"port=-1":         `port is "-1"`,
		"port=65536":      `port is "65536"`,
		"port=4294967376": `port is "4294967376"`,
		"port=Metrics":    `port is "Metrics"`,
		"port=a&port=b":   "given 2 times",
		"prot=metrics":    `unknown parameter "prot"`,
		"port=%zz":        "malformed",
	} {
		if _, err := parsePort(query); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got the error %v, want one with %q", query, err, want)
		}
	}
}
