package hostadmission

import (
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/admission"
	"k8s.io/apiserver/pkg/admission/plugin/namespace/lifecycle"
	"k8s.io/apiserver/pkg/admission/plugin/resourcequota"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

func TestExemptions(t *testing.T) {
	peer, binding := &peering.PeerEndpoint{}, &peering.LBBinding{}
	finalized, retained, changed := binding.DeepCopy(), binding.DeepCopy(), binding.DeepCopy()
	finalized.Finalizers = []string{"example.com/finalizer"}
	retained.Spec.DeletionPolicy = "Retain"
	changed.Spec.Ports = []peering.BindingPort{{Port: 80}}

	for name, test := range map[string]struct {
		object, old        runtime.Object
		subresource        string
		forUser, forServer bool
	}{
		"a heartbeat":          {object: &peering.PeerLease{}, subresource: "lease", forUser: true, forServer: true},
		"reading targets":      {subresource: "targets", forUser: true, forServer: true},
		"creating a peer":      {object: peer, forServer: true},
		"deleting a binding":   {old: binding, forServer: true},
		"writing status":       {object: changed, old: binding, subresource: "status", forServer: true},
		"removing a finalizer": {object: binding, old: finalized, forServer: true},
		"retaining a balancer": {object: retained, old: binding, forServer: true},
		"creating a binding":   {object: binding},
		"changing a balancer":  {object: changed, old: binding},
	} {
		a := admission.NewAttributesRecord(test.object, test.old, schema.GroupVersionKind{}, "", "", schema.GroupVersionResource{}, test.subresource, "", nil, false, nil)
		for fromServer, want := range map[bool]bool{false: test.forUser, true: test.forServer} {
			if got := exempt(resourcequota.PluginName, a, fromServer); got != want {
				t.Errorf("%s, from the server: %v: exempt is %v, want %v", name, fromServer, got, want)
			}
		}
		if got, want := exempt(lifecycle.PluginName, a, true), test.forUser; got != want {
			t.Errorf("%s: exempt from the namespace's lifecycle is %v, want %v", name, got, want)
		}
	}
}
