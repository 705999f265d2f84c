package flap

import (
	"iter"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"

	"github.com/peer-apiserver/peer-apiserver/internal/controller/binding/membership"
)

// label is a key and its value. The zero label is one that every peer has.
type label struct{ key, value string }

// labelIndex narrows the search for a peer's bindings and a binding's peers, so that a change costs
// nothing for the rest of the namespace. The caller still has to try the selectors.
type labelIndex struct {
	// peers has each peer's name under all its labels.
	peers membership.Index[label, string]
	// bindings has each binding under one label that its selector requires.
	bindings membership.Index[label, *binding]
}

func newLabelIndex() labelIndex {
	return labelIndex{peers: membership.Index[label, string]{}, bindings: membership.Index[label, *binding]{}}
}

func eachLabel(set labels.Set) iter.Seq[label] {
	return func(yield func(label) bool) {
		for key, value := range set {
			if !yield(label{key, value}) {
				return
			}
		}
		yield(label{})
	}
}

func (x labelIndex) addPeer(name string, set labels.Set) {
	for l := range eachLabel(set) {
		x.peers.Add(l, name)
	}
}

func (x labelIndex) removePeer(name string, set labels.Set) {
	for l := range eachLabel(set) {
		x.peers.Remove(l, name)
	}
}

func (x labelIndex) addBinding(b *binding) {
	for _, selector := range b.selectors {
		l := x.rarestLabel(selector)
		b.indexedBy = append(b.indexedBy, l)
		x.bindings.Add(l, b)
	}
}

func (x labelIndex) removeBinding(b *binding) {
	for _, l := range b.indexedBy {
		x.bindings.Remove(l, b)
	}
}

// rarestLabel returns the least used of the labels that a selector requires, or the zero label if there are none.
func (x labelIndex) rarestLabel(selector labels.Selector) (rarest label) {
	uses := func(l label) int { return len(x.peers[l]) + len(x.bindings[l]) }
	requirements, _ := selector.Requirements()
	for _, r := range requirements {
		if values := r.ValuesUnsorted(); len(values) == 1 && (r.Operator() == selection.Equals || r.Operator() == selection.In) {
			if l := (label{r.Key(), values[0]}); rarest == (label{}) || uses(l) < uses(rarest) {
				rarest = l
			}
		}
	}
	return rarest
}

// bindingsFor yields every binding that selects a peer with these labels. It may yield others, and one twice.
func (x labelIndex) bindingsFor(set labels.Set) iter.Seq[*binding] {
	return func(yield func(*binding) bool) {
		for l := range eachLabel(set) {
			for b := range x.bindings[l] {
				if !yield(b) {
					return
				}
			}
		}
	}
}

// peersFor yields the name of every peer that the binding selects. It may yield others, and one twice.
func (x labelIndex) peersFor(b *binding) iter.Seq[string] {
	return func(yield func(string) bool) {
		for _, l := range b.indexedBy {
			for name := range x.peers[l] {
				if !yield(name) {
					return
				}
			}
		}
	}
}
