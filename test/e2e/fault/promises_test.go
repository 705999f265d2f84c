//go:build e2e

package fault

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// maxChurned bounds the objects of each kind that exist at once.
const maxChurned = 4

// promises are what the server has acknowledged of one kind. Names are used once,
// so a write whose outcome is unknown cannot undo a later one.
type promises struct {
	// created has no object whose deletion has been tried.
	created, deleted []string
	// doomed are those, and objects that may have been created, until a delete is answered.
	doomed []string
	// lost were acknowledged, and not there for the first attempt to delete them.
	lost []string
}

func (p *promises) step(random *rand.Rand, name string, create func() error, remove func(string) error) {
	if len(p.created)+len(p.doomed) < maxChurned {
		if create() == nil {
			p.created = append(p.created, name)
		} else {
			p.doomed = append(p.doomed, name)
		}
		return
	}
	first := len(p.doomed) == 0
	if first {
		i := random.IntN(len(p.created))
		p.doomed = append(p.doomed, p.created[i])
		p.created = slices.Delete(p.created, i, i+1)
	}
	err := remove(p.doomed[0])
	if err == nil {
		p.deleted = append(p.deleted, p.doomed[0])
	}
	if first && apierrors.IsNotFound(err) {
		p.lost = append(p.lost, p.doomed[0])
	}
	if err == nil || apierrors.IsNotFound(err) {
		p.doomed = p.doomed[1:]
	}
}

// broken names the acknowledged writes that stored does not show. A delete promises
// only the deletion timestamp: the object stays until its finalizers are done.
func (p *promises) broken(stored []metav1.ObjectMeta) (writes []string) {
	live := func(name string) bool {
		return slices.ContainsFunc(stored, func(o metav1.ObjectMeta) bool { return o.Name == name && o.DeletionTimestamp == nil })
	}
	for _, name := range slices.Concat(slices.DeleteFunc(slices.Clone(p.created), live), p.lost) {
		writes = append(writes, "create "+name)
	}
	for _, name := range p.deleted {
		if live(name) {
			writes = append(writes, "delete "+name)
		}
	}
	return writes
}

func TestFaultCheckerSeesLostWrites(t *testing.T) {
	a := []string{"a"}
	live := []metav1.ObjectMeta{{Name: "a"}}
	terminating := []metav1.ObjectMeta{{Name: "a", DeletionTimestamp: new(metav1.Now())}}
	for name, test := range map[string]struct {
		promises promises
		stored   []metav1.ObjectMeta
		want     []string
	}{
		"created and there":       {promises{created: a}, live, nil},
		"created and gone":        {promises{created: a}, nil, []string{"create a"}},
		"created and terminating": {promises{created: a}, terminating, []string{"create a"}},
		"missing for its delete":  {promises{lost: a}, live, []string{"create a"}},
		"deleted and gone":        {promises{deleted: a}, nil, nil},
		"deleted and terminating": {promises{deleted: a}, terminating, nil},
		"deleted and there":       {promises{deleted: a}, live, []string{"delete a"}},
		"unknown and there":       {promises{doomed: a}, live, nil},
		"unknown and gone":        {promises{doomed: a}, nil, nil},
	} {
		if diff := cmp.Diff(test.want, test.promises.broken(test.stored)); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
	}
}
