package coreapi

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apiserver/pkg/registry/generic"
	"k8s.io/apiserver/pkg/registry/rest"
	"k8s.io/apiserver/pkg/storage"
	storageerrors "k8s.io/apiserver/pkg/storage/errors"
	"k8s.io/klog/v2"
)

const (
	// eventsPrefix is under --etcd-prefix. Replicas of the first release read nothing there.
	eventsPrefix = "/events"

	eventLifetime = time.Hour
	// ttlSlack leaves to etcd, which deletes them in bulk, the Events whose TTL is about to end.
	// The Events of one minute share an etcd lease.
	ttlSlack = 2 * time.Minute
	// maxEvents is more than the recorder's limits let one leader store in an hour.
	maxEvents   = 10_000
	sweepPeriod = 5 * time.Minute
)

var eventsResource = corev1.Resource("events")

// EventStore keeps a standalone server's Events in etcd. Only the leader writes them, and not through the API.
type EventStore struct {
	storage storage.Interface
	// Close ends the connection to etcd.
	Close func()
}

// OpenEventStore connects to the etcd that has the server's other objects.
func OpenEventStore(getter generic.RESTOptionsGetter) (*EventStore, error) {
	options, err := getter.GetRESTOptions(eventsResource, newEvent())
	if err != nil {
		return nil, err
	}
	config, serializer := *options.StorageConfig, protobuf.NewSerializer(eventScheme, eventScheme)
	config.EncodeVersioner = corev1.SchemeGroupVersion
	config.Codec = eventCodecs.CodecForVersions(serializer, serializer, corev1.SchemeGroupVersion, corev1.SchemeGroupVersion)
	// No watch cache: Events are seldom read, and it would keep them all in every replica's memory.
	raw, destroy, err := generic.NewRawStorage(&config, newEvent, newEventList, eventsPrefix)
	if err != nil {
		return nil, fmt.Errorf("setting up the storage of events: %w", err)
	}
	return &EventStore{storage: raw, Close: destroy}, nil
}

func newEvent() runtime.Object     { return &corev1.Event{} }
func newEventList() runtime.Object { return &corev1.EventList{} }

func eventKey(event *corev1.Event) string {
	return path.Join(eventsPrefix, event.Namespace, event.Name)
}

// Create stores an Event, which etcd deletes an hour later, whichever release runs by then.
func (s *EventStore) Create(ctx context.Context, event *corev1.Event) error {
	event = event.DeepCopy()
	rest.FillObjectMetaSystemFields(event)
	err := s.storage.Create(ctx, eventKey(event), event, nil, uint64(eventLifetime.Seconds()))
	return storageerrors.InterpretCreateError(err, eventsResource, event.Name)
}

// Run deletes Events that are too old or too many, until ctx ends. TTLs and rate limits are not
// enough: etcd starts every TTL anew after a restart or a restore, and each leader has limits of its own.
func (s *EventStore) Run(ctx context.Context) error {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		if err := s.sweep(ctx); err != nil && ctx.Err() == nil {
			klog.FromContext(ctx).Error(err, "Cannot delete old Events")
		}
	}, sweepPeriod)
	return nil
}

func (s *EventStore) sweep(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, sweepPeriod)
	defer cancel()
	var list corev1.EventList
	if err := s.storage.GetList(ctx, eventsPrefix, storage.ListOptions{Recursive: true, Predicate: storage.Everything}, &list); err != nil {
		return err
	}
	for _, event := range surplus(list.Items, time.Now()) {
		err := s.storage.Delete(ctx, eventKey(&event), newEvent(), nil, storage.ValidateAllObjectFunc, &event, storage.DeleteOptions{})
		if err != nil && !storage.IsNotFound(err) {
			return err
		}
	}
	return nil
}

// surplus sorts events, and returns those that are too old or are not among the newest maxEvents.
func surplus(events []corev1.Event, now time.Time) []corev1.Event {
	// The recorder names Events by their time, more exactly than their timestamps give it.
	slices.SortFunc(events, func(a, b corev1.Event) int { return strings.Compare(a.Name, b.Name) })
	count := max(len(events)-maxEvents, 0)
	for count < len(events) && now.Sub(events[count].LastTimestamp.Time) > eventLifetime+ttlSlack {
		count++
	}
	return events[:count]
}
