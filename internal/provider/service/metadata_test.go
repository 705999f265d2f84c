package service

import (
	"errors"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func TestBadLabelsAndAnnotationsAreRefusedByName(t *testing.T) {
	for _, test := range []struct{ parameter, value, want string }{
		{"label.", "a", "not a label's key"},
		{"label.-team", "a", "not a label's key"},
		{"label.Example.com/team", "a", "not a label's key"},
		{"label.team", "a b", "must be a label's value"},
		{"label.team", strings.Repeat("a", 64), "must be a label's value"},
		{"label." + labelBalancer, "a", "reserved"},
		{"label.kubernetes.io/service-name", "kubernetes", "reserved"},
		{"label.multicluster.kubernetes.io/service-name", "other", "reserved"},
		{"label.endpointslice.kubernetes.io/managed-by", "other", "reserved"},
		{"label.endpointslice.kubernetes.io/skip-mirror", "false", "reserved"},
		{"label.endpoints.kubernetes.io/managed-by", "other", "reserved"},
		{"label.service.kubernetes.io/headless", "", "reserved"},
		{"annotation._note", "a", "not an annotation's key"},
		{"annotation." + annotationBinding, "other", "reserved"},
		{"annotation." + annotationManagedLabels, "team", "reserved"},
		{"labels.team", "a", "label.KEY"},
	} {
		_, err := parseSettings(provider.Spec{Parameters: map[string]string{test.parameter: test.value}})
		refused, ok := errors.AsType[*provider.RefusedError](err)
		if !ok || !strings.Contains(refused.Message, test.parameter) || !strings.Contains(refused.Message, test.want) {
			t.Errorf("%s=%s: got the error %v, want a refusal with the parameter and %q", test.parameter, test.value, err, test.want)
		}
	}
}

func TestOnlyTheBindingsOwnKeysAreRemoved(t *testing.T) {
	type keys = map[string]string
	// metaFor is a Service's metadata for these parameters, after someone else has added to it.
	metaFor := func(parameters keys, othersAdded bool) metav1.ObjectMeta {
		s, err := parseSettings(provider.Spec{Parameters: parameters})
		if err != nil {
			t.Fatal(err)
		}
		service, err := desiredService(balancerOf(), s)
		if err != nil {
			t.Fatal(err)
		}
		if othersAdded {
			service.Labels["theirs"], service.Annotations["theirs"] = "1", "2"
		}
		return service.ObjectMeta
	}
	for name, test := range map[string]struct{ before, after keys }{
		"added":          {nil, keys{"label.app.kubernetes.io/name": "db", "annotation.Example.com/note": "a, b"}},
		"changed":        {keys{"label.a": "1", "annotation.a": "1"}, keys{"label.a": "", "annotation.a": "2"}},
		"one is removed": {keys{"label.a": "1", "label.b": "2", "annotation.a": "3"}, keys{"label.b": "2", "annotation.a": "3"}},
		"all removed":    {keys{"label.a": "1", "annotation.b": "2", "annotation.c": "3"}, nil},
	} {
		got, want := metaFor(test.before, true), metaFor(test.after, false)
		mergeMeta(&got, &want)
		if diff := cmp.Diff(metaFor(test.after, true), got); diff != "" {
			t.Errorf("%s: %s", name, diff)
		}
	}
}
