// Package events tells what happened to peers and bindings. It runs on the leader, logs every
// transition, and stores as many of them as Events as its limits allow.
//
// It does not use client-go's recorder. That one stores 25 Events of an object and then one every
// five minutes, folds repeats into a count, which loses their order, and has no overall limit.
package events

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"sync"
	"time"
	"unicode"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/tools/reference"
	"k8s.io/klog/v2"

	"github.com/peer-apiserver/peer-apiserver/internal/bounds"
	peeringscheme "github.com/peer-apiserver/peer-apiserver/pkg/generated/clientset/scheme"
)

const (
	component = "peer-apiserver"

	// How many Events of each kind are stored at once, before refillPeriod applies.
	peerBurst    = 200
	bindingBurst = 500
)

// Sink stores one Event. It returns the errors of the Kubernetes API.
type Sink func(context.Context, *corev1.Event) error

// Recorder is the record.EventRecorder of one term. Its methods never wait for the Sink.
type Recorder struct {
	logger klog.Logger
	sink   Sink
	// Each kind has its own limits, so that a mass expiry cannot crowd out the bindings' Events.
	peers, bindings *queue
	// loggedFailures has each metav1.StatusReason that the Sink has failed with.
	loggedFailures sync.Map

	mu sync.Mutex
	// lastStamp is the time in the name of the latest Event, in nanoseconds.
	lastStamp int64
}

var _ record.EventRecorder = &Recorder{}

// NewRecorder returns a Recorder that logs at once, and stores while Run runs.
func NewRecorder(logger klog.Logger, sink Sink) *Recorder {
	return &Recorder{logger: logger, sink: sink, peers: newQueue("PeerEndpoint", peerBurst), bindings: newQueue("LBBinding", bindingBurst)}
}

// Event records one transition of a peer, a binding or a provider. Providers share the bindings' limits.
func (r *Recorder) Event(object runtime.Object, eventType, reason, message string) {
	r.record(object, nil, eventType, reason, message)
}

// Eventf is Event with a formatted message.
func (r *Recorder) Eventf(object runtime.Object, eventType, reason, format string, args ...any) {
	r.record(object, nil, eventType, reason, fmt.Sprintf(format, args...))
}

// AnnotatedEventf is Eventf with annotations for the Event.
func (r *Recorder) AnnotatedEventf(object runtime.Object, annotations map[string]string, eventType, reason, format string, args ...any) {
	r.record(object, annotations, eventType, reason, fmt.Sprintf(format, args...))
}

func (r *Recorder) record(object runtime.Object, annotations map[string]string, eventType, reason, message string) {
	about, err := reference.GetReference(peeringscheme.Scheme, object)
	if err != nil {
		r.logger.Error(err, "Cannot record an event", "reason", reason)
		return
	}
	event := r.newEvent(*about, eventType, reason, message)
	event.Annotations = annotations
	r.logger.Info("Event occurred", "object", klog.KRef(about.Namespace, about.Name), "kind", about.Kind, "type", eventType, "reason", reason, "message", event.Message)
	if about.Kind == r.peers.kind {
		r.peers.offer(event)
	} else {
		r.bindings.offer(event)
	}
}

func (r *Recorder) newEvent(about corev1.ObjectReference, eventType, reason, message string) *corev1.Event {
	now := time.Now()
	r.mu.Lock()
	defer r.mu.Unlock()
	r.lastStamp = max(now.UnixNano(), r.lastStamp+1)
	return &corev1.Event{
		// Lists are in the order of names, and an Event's timestamps have only whole seconds.
		// So a name with just the time makes kubectl show Events in the order that they happened.
		// Kubernetes keeps the Events of cluster-scoped objects in the default namespace.
		ObjectMeta:     metav1.ObjectMeta{Namespace: cmp.Or(about.Namespace, metav1.NamespaceDefault), Name: fmt.Sprintf("%s.%016x", component, r.lastStamp)},
		InvolvedObject: about,
		Type:           eventType, Reason: reason, Message: oneLine(message),
		FirstTimestamp: metav1.NewTime(now), LastTimestamp: metav1.NewTime(now), Count: 1,
		Source: corev1.EventSource{Component: component}, ReportingController: component,
	}
}

// oneLine makes a message safe for a log and a terminal. It may quote a backend or a provider.
func oneLine(message string) string {
	line := strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, message)
	return bounds.Clip(line, bounds.Message)
}
