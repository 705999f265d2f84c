package balancer

import (
	"encoding/json"
	"os"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
)

func TestAReleasedBalancerFileOpensWhole(t *testing.T) {
	const id = "3f1c1f0e-6d0b-5a54-9f0e-0c6f3b1a7d11"
	p := &hostlb.Store{Dir: "testdata/v1", Validate: validateStored}
	b, err := p.Read(id)
	if err != nil {
		t.Fatal(err)
	}
	content, _ := os.ReadFile(p.Path(id))
	again, _ := json.Marshal(b)
	if diff := cmp.Diff(string(content), string(again)+"\n"); diff != "" {
		t.Errorf("-stored +written again:\n%s", diff)
	}
}
