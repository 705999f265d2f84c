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

// ackedWrites tracks the creates and deletes of one kind that the server has acknowledged. Each name is used
// once, so a write whose outcome is unknown cannot undo a later one.
type ackedWrites struct {
	// created and deleted are the acknowledged writes. An object leaves created at the first attempt to delete
	// it.
	created, deleted []string
	// toDelete are the objects that may or may not exist, because a create failed or a delete has not been
	// answered.
	toDelete []string
	// lost are the objects whose create was acknowledged, but whose first delete got NotFound.
	lost []string
}

func (p *ackedWrites) step(random *rand.Rand, name string, create func() error, remove func(string) error) {
	if len(p.created)+len(p.toDelete) < maxChurned {
		if create() == nil {
			p.created = append(p.created, name)
		} else {
			p.toDelete = append(p.toDelete, name)
		}
		return
	}
	first := len(p.toDelete) == 0
	if first {
		i := random.IntN(len(p.created))
		p.toDelete = append(p.toDelete, p.created[i])
		p.created = slices.Delete(p.created, i, i+1)
	}
	err := remove(p.toDelete[0])
	if err == nil {
		p.deleted = append(p.deleted, p.toDelete[0])
	}
	if first && apierrors.IsNotFound(err) {
		p.lost = append(p.lost, p.toDelete[0])
	}
	if err == nil || apierrors.IsNotFound(err) {
		p.toDelete = p.toDelete[1:]
	}
}

// missing returns the acknowledged writes that stored does not show. A delete guarantees only a deletion
// timestamp, because the object stays until its finalizers are removed.
func (p *ackedWrites) missing(stored []metav1.ObjectMeta) (writes []string) {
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
		ackedWrites ackedWrites
		stored      []metav1.ObjectMeta
		want        []string
	}{
		"created and there":       {ackedWrites{created: a}, live, nil},
		"created and gone":        {ackedWrites{created: a}, nil, []string{"create a"}},
		"created and terminating": {ackedWrites{created: a}, terminating, []string{"create a"}},
		"missing for its delete":  {ackedWrites{lost: a}, live, []string{"create a"}},
		"deleted and gone":        {ackedWrites{deleted: a}, nil, nil},
		"deleted and terminating": {ackedWrites{deleted: a}, terminating, nil},
		"deleted and there":       {ackedWrites{deleted: a}, live, []string{"delete a"}},
		"unknown and there":       {ackedWrites{toDelete: a}, live, nil},
		"unknown and gone":        {ackedWrites{toDelete: a}, nil, nil},
	} {
		if diff := cmp.Diff(test.want, test.ackedWrites.missing(test.stored)); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
	}
}
