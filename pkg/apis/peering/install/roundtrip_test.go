package install

import (
	"testing"

	"k8s.io/apimachinery/pkg/api/apitesting/roundtrip"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/fuzzer"
)

func TestObjectsSurviveJSONAndProtobuf(t *testing.T) {
	roundtrip.RoundTripProtobufTestForAPIGroup(t, Install, fuzzer.Funcs)
}
