package balancer

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/internal/hostlb"
)

func FuzzAStoredBalancerReadsTheSameOnceSavedAgain(f *testing.F) {
	const file = `{"version": 1, "id": "id", "namespace": "n", "name": "db", "spec": {"listeners": [{"port": 80, "protocol": "TCP"}]},
		"backends": [{"name": "a", "state": "Ready", "weight": 1, "addresses": ["192.0.2.1"]}]}`
	f.Add(file)
	f.Add("\ufeff" + file)
	f.Add(strings.Replace(file, "192.0.2.1", "0.0.0.0", 1))
	f.Add(strings.Replace(file, `"id": "id"`, `"id": "other"`, 1))
	f.Add("null")
	p := &hostlb.Store{Dir: f.TempDir(), Validate: validateStored}
	f.Fuzz(func(t *testing.T, content string) {
		resave := func(content []byte) ([]byte, error) {
			if err := os.WriteFile(p.Path("id"), content, 0o600); err != nil {
				t.Fatal(err)
			}
			b, err := p.Read("id")
			if err != nil {
				return nil, err
			}
			if b.ID != "id" || len(b.Spec.Listeners) == 0 {
				t.Errorf("would serve %+v", b)
			}
			return json.Marshal(b)
		}
		saved, err := resave([]byte(content))
		if err != nil {
			if content == file {
				t.Fatal(err)
			}
			return
		}
		if again, err := resave(saved); err != nil || string(again) != string(saved) {
			t.Errorf("%s came back as %s, %v", saved, again, err)
		}
	})
}
