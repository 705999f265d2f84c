package haproxy

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/peer-apiserver/peer-apiserver/pkg/provider"
)

func TestPatchedFilesEqualThoseMadeAfresh(t *testing.T) {
	padding := regexp.MustCompile(`(?m) +(,?)$`)
	tidy := func(content []byte) string { return strings.TrimSpace(padding.ReplaceAllString(string(content), "$1")) }
	for seed := range uint64(4) {
		random := rand.New(rand.NewPCG(seed, 0))
		dir, all := &directory{root: t.TempDir()}, balancers{}
		change := func(id string, second int) *balancer {
			all[id] = mustBuild(t, all[id], healthy(func(r *provider.Request) {
				r.ID, r.Backends = id, nil
				for n := range random.IntN(1 + second) {
					r.Backends = append(r.Backends, backend(fmt.Sprint("b", n), fmt.Sprint("192.0.2.", 1+random.IntN(2))))
				}
			}), epoch.Add(time.Duration(second)*time.Second))
			return all[id]
		}
		for n := range 4 {
			change(fmt.Sprint("id", n), 0)
		}
		change("id2-parked", 0).Parked = errors.New("the port is taken")
		p := newPatcher(dir, all)
		for second := range 20 {
			changed := balancers{}
			for range 1 + random.IntN(2) {
				id := fmt.Sprint("id", random.IntN(4))
				changed[id] = change(id, second)
			}
			if err := p.save(changed); err != nil {
				t.Fatal(err)
			}
			for name, want := range map[string][]byte{configFile: all.render(), stateFile: encodeState(all), copyFile: encodeState(all)} {
				got, err := os.ReadFile(dir.path(name))
				if err != nil {
					t.Fatal(err)
				}
				if diff := cmp.Diff(tidy(want), tidy(got)); diff != "" {
					t.Fatalf("seed %d, second %d, %s (-afresh +patched):\n%s", seed, second, name, diff)
				}
			}
		}
	}
}
