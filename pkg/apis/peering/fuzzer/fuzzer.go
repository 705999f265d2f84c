// Package fuzzer makes random peering objects that survive defaulting, for round-trip tests.
package fuzzer

import (
	"cmp"

	"k8s.io/apimachinery/pkg/runtime/serializer"
	"sigs.k8s.io/randfill"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

// Funcs fills in the fields that would otherwise be defaulted. It is a
// FuzzerFuncs of k8s.io/apimachinery/pkg/api/apitesting/fuzzer.
func Funcs(serializer.CodecFactory) []any {
	return []any{
		func(spec *peering.PeerEndpointSpec, c randfill.Continue) {
			c.FillNoCustom(spec)
			spec.Weight = new(c.Int31())
		},
		func(policy *peering.LeasePolicy, c randfill.Continue) {
			c.FillNoCustom(policy)
			policy.DurationSeconds = cmp.Or(policy.DurationSeconds, 1)
		},
		func(spec *peering.InvitationSpec, c randfill.Continue) {
			c.FillNoCustom(spec)
			spec.Uses, spec.TTLSeconds = cmp.Or(spec.Uses, 1), cmp.Or(spec.TTLSeconds, 1)
		},
		func(limits *peering.PeerLimits, c randfill.Continue) {
			c.FillNoCustom(limits)
			limits.MaxWeight = cmp.Or(limits.MaxWeight, 1)
		},
		func(state *peering.LeaseState, c randfill.Continue) { *state = peering.LeaseState("s" + c.String(0)) },
		func(policy *peering.LivenessLossPolicy, c randfill.Continue) {
			*policy = peering.LivenessLossPolicy("l" + c.String(0))
		},
		func(policy *peering.DeletionPolicy, c randfill.Continue) {
			*policy = peering.DeletionPolicy("d" + c.String(0))
		},
	}
}
