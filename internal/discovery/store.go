package discovery

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	peeringclient "github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset/typed/peering/v1alpha1"
	listers "github.com/peer-apiserver/peer-apiserver/pkg/generated/listers/peering/v1alpha1"
)

// annotationGoneSince is when a member left its source's list. It is stored so that a change of
// leader does not restart Config.KeepGone.
const annotationGoneSince = v1alpha1.GroupName + "/gone-since"

const (
	fieldManager = "peer-apiserver-discovery"
	writeTimeout = 10 * time.Second
)

var errNameTaken = errors.New("a PeerEndpoint that the server did not make has its name; delete that object")

// store reads and writes one source's objects. It sets only the fields that a
// Member has, so an operator's drain and labels stay.
type store struct {
	client peeringclient.PeerEndpointInterface
	// lister sees only objects with the role label, which users cannot set.
	lister      listers.PeerEndpointNamespaceLister
	role        string
	annotations []string
}

func (s *store) list() []*v1alpha1.PeerEndpoint {
	// A lister's only error is from a selector.
	peers, _ := s.lister.List(labels.Everything())
	slices.SortFunc(peers, func(a, b *v1alpha1.PeerEndpoint) int { return strings.Compare(a.Name, b.Name) })
	return peers
}

// members returns the stored members, split by whether they have annotationGoneSince.
func (s *store) members() (present, gone []Member) {
	for _, peer := range s.list() {
		member := Member{Name: peer.Name, Ports: peer.Spec.Ports, Hostname: peer.Spec.Hostname, Annotations: map[string]string{}}
		for _, text := range peer.Spec.Addresses {
			if address, err := netip.ParseAddr(text); err == nil {
				member.Addresses = append(member.Addresses, address)
			}
		}
		for _, key := range s.annotations {
			if value, ok := peer.Annotations[key]; ok {
				member.Annotations[key] = value
			}
		}
		if _, ok := peer.Annotations[annotationGoneSince]; ok {
			gone = append(gone, member)
		} else {
			present = append(present, member)
		}
	}
	return present, gone
}

// publish creates or updates the member's object, and writes nothing if that is up to date. An
// empty version keeps the stored one.
func (s *store) publish(ctx context.Context, member Member, version string, verdict v1alpha1.ProbeStatus) error {
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	have, err := s.lister.Get(member.Name)
	if err != nil {
		if have, err = s.create(ctx, member, version); err != nil {
			return err
		}
	}

	var updateErr error
	if want := s.apply(have, member, version); !equality.Semantic.DeepEqual(have, want) {
		updated, err := s.client.Update(ctx, want, metav1.UpdateOptions{FieldManager: fieldManager})
		switch {
		case err == nil:
			have = updated
		case apierrors.IsConflict(err):
			return err
		default:
			updateErr = err
			if !slices.Equal(have.Spec.Addresses, want.Spec.Addresses) || !slices.Equal(have.Spec.Ports, want.Spec.Ports) {
				// The check was of the new address, but the object still has the old one, which
				// must not be shown as Ready.
				verdict = failure("it has moved to an address that could not be stored")
			}
		}
	}
	if _, err := s.setVerdict(ctx, have, verdict); err != nil {
		return err
	}
	return updateErr
}

func (s *store) create(ctx context.Context, member Member, version string) (*v1alpha1.PeerEndpoint, error) {
	blank := &v1alpha1.PeerEndpoint{ObjectMeta: metav1.ObjectMeta{
		Namespace: Namespace,
		Name:      member.Name,
		Labels:    map[string]string{v1alpha1.LabelRole: s.role},
	}}
	peer, err := s.client.Create(ctx, s.apply(blank, member, version), metav1.CreateOptions{FieldManager: fieldManager})
	if !apierrors.IsAlreadyExists(err) {
		return peer, err
	}
	// Either the cache is behind, or the object is not ours.
	if peer, err = s.client.Get(ctx, member.Name, metav1.GetOptions{}); err != nil {
		return nil, err
	}
	if peer.Labels[v1alpha1.LabelRole] != s.role {
		return nil, errNameTaken
	}
	return peer, nil
}

// apply returns a copy of peer that describes the member.
func (s *store) apply(peer *v1alpha1.PeerEndpoint, member Member, version string) *v1alpha1.PeerEndpoint {
	peer = peer.DeepCopy()
	peer.Spec.Addresses = nil
	for _, address := range member.Addresses {
		peer.Spec.Addresses = append(peer.Spec.Addresses, address.String())
	}
	peer.Spec.Ports = member.Ports
	peer.Spec.Hostname = member.Hostname
	if version != "" {
		peer.Spec.Version = version
	}
	delete(peer.Annotations, annotationGoneSince)
	for _, key := range s.annotations {
		if value := member.Annotations[key]; value != "" {
			metav1.SetMetaDataAnnotation(&peer.ObjectMeta, key, value)
		} else {
			delete(peer.Annotations, key)
		}
	}
	return peer
}

func (s *store) setVerdict(ctx context.Context, peer *v1alpha1.PeerEndpoint, verdict v1alpha1.ProbeStatus) (*v1alpha1.PeerEndpoint, error) {
	if stored := peer.Status.Probe; stored != nil && stored.Result == verdict.Result && stored.Message == verdict.Message {
		return peer, nil
	}
	peer = peer.DeepCopy()
	peer.Status.Probe = &verdict
	return s.client.UpdateStatus(ctx, peer, metav1.UpdateOptions{FieldManager: fieldManager})
}

// handleGone marks the objects of unlisted members as gone and not Ready, and deletes those that
// have been gone for keep.
func (s *store) handleGone(ctx context.Context, listed func(name string) bool, keep time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	var errs []error
	for _, peer := range s.list() {
		if listed(peer.Name) {
			continue
		}
		if err := s.handleOneGone(ctx, peer, keep); err != nil && !apierrors.IsConflict(err) && !apierrors.IsNotFound(err) {
			errs = append(errs, fmt.Errorf("%s: %w", peer.Name, err))
		}
	}
	return errors.Join(errs...)
}

func (s *store) handleOneGone(ctx context.Context, peer *v1alpha1.PeerEndpoint, keep time.Duration) error {
	peer, err := s.setVerdict(ctx, peer, failure("it is no longer listed as a member"))
	if err != nil {
		return err
	}
	since, err := time.Parse(time.RFC3339, peer.Annotations[annotationGoneSince])
	if err != nil {
		since = time.Now()
		peer = peer.DeepCopy()
		metav1.SetMetaDataAnnotation(&peer.ObjectMeta, annotationGoneSince, since.UTC().Format(time.RFC3339))
		if peer, err = s.client.Update(ctx, peer, metav1.UpdateOptions{FieldManager: fieldManager}); err != nil {
			return err
		}
	}
	// Keep an object that has spec.drain set. Otherwise its member could come back without the
	// drain.
	if peer.Spec.Drain || peer.DeletionTimestamp != nil || time.Since(since) < keep {
		return nil
	}
	return s.client.Delete(ctx, peer.Name, metav1.DeleteOptions{
		Preconditions: &metav1.Preconditions{UID: &peer.UID, ResourceVersion: &peer.ResourceVersion},
	})
}
