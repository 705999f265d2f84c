// Package apilevel numbers the releases that add to the API, and reads and writes the level on a
// replica's PeerEndpoint.
package apilevel

import (
	"fmt"
	"strconv"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

// Level says which features of the API a release knows: those of its own level and below.
type Level int

const (
	// First is the level of the first release, which writes no annotation.
	First Level = 1
	// Current is the level of this build.
	Current Level = 2
)

// Annotation is on each replica's PeerEndpoint, as LEVEL/HOLDER. It names the holder of the lease
// because the first release keeps the annotations that it finds: a replica that is rolled back
// would otherwise go on claiming its former level.
const Annotation = peering.GroupName + "/api-level"

// Mark says on a replica's PeerEndpoint that the holder of its lease is at the Current level.
func Mark(replica *peering.PeerEndpoint) {
	metav1.SetMetaDataAnnotation(&replica.ObjectMeta, Annotation, fmt.Sprintf("%d/%s", Current, Holder(replica)))
}

// Holder returns the holder of a peer's lease, which is empty before the first heartbeat.
func Holder(peer *peering.PeerEndpoint) string {
	if peer.Status.Lease == nil {
		return ""
	}
	return peer.Status.Lease.Holder
}

// Of returns the level of a replica, given its PeerEndpoint's annotations and the holder of its lease.
func Of(annotations map[string]string, holder string) Level {
	number, writer, ok := strings.Cut(annotations[Annotation], "/")
	level, err := strconv.Atoi(number)
	if !ok || err != nil || writer != holder {
		return First
	}
	return max(Level(level), First)
}
