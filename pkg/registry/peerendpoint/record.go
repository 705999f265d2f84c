package peerendpoint

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

// checkHeartbeat returns an error if the peer's lease record does not allow the heartbeat.
func checkHeartbeat(peer *peering.PeerEndpoint, beat peering.PeerLeaseSpec) error {
	record := peer.Status.Lease
	switch {
	case peer.Spec.Lease == nil:
		return apierrors.NewBadRequest(fmt.Sprintf("PeerEndpoint %q takes no heartbeats: set its spec.lease first", peer.Name))
	case record == nil:
		return nil
	case beat.Holder == record.Holder && beat.Sequence != 0 && beat.Sequence < record.Sequence:
		// This case comes before TakeOver, because a process's first heartbeat has that set, and
		// may be the one that arrives late.
		return conflict(peer, v1alpha1.CauseStaleSequence, "spec.sequence",
			fmt.Sprintf("heartbeat %d arrived after heartbeat %d", beat.Sequence, record.Sequence))
	case beat.TakeOver:
		return nil
	case record.State == peering.LeaseStateReleased && !matchesRecord(record, beat):
		return conflict(peer, v1alpha1.CauseLeaseHeld, "spec.holder",
			fmt.Sprintf("the lease was released by %q; set spec.takeOver to acquire it", record.Holder))
	case beat.Holder != record.Holder:
		return conflict(peer, v1alpha1.CauseLeaseHeld, "spec.holder",
			fmt.Sprintf("the lease belongs to %q; set spec.takeOver to displace it", record.Holder))
	default:
		return nil
	}
}

func conflict(peer *peering.PeerEndpoint, cause metav1.CauseType, field, message string) error {
	err := apierrors.NewConflict(resource, peer.Name, errors.New(message))
	err.ErrStatus.Details.Causes = []metav1.StatusCause{{Type: cause, Field: field, Message: message}}
	return err
}

// matchesRecord reports whether a heartbeat has the holder, state and message that are already recorded.
func matchesRecord(record *peering.LeaseRecord, beat peering.PeerLeaseSpec) bool {
	return record != nil && record.Holder == beat.Holder && record.State == beat.State && record.Message == messageOf(beat)
}

// messageOf returns the message to record. Only NotReady has one, so no other renewal can cost a write.
func messageOf(beat peering.PeerLeaseSpec) string {
	if beat.State != peering.LeaseStateNotReady {
		return ""
	}
	return beat.Message
}

// nextRecord returns the record that an accepted heartbeat puts in place of old.
func nextRecord(old *peering.LeaseRecord, beat peering.PeerLeaseSpec, now time.Time) *peering.LeaseRecord {
	stamp := metav1.NewMicroTime(now.Truncate(time.Microsecond))
	record := &peering.LeaseRecord{Holder: beat.Holder, State: beat.State, Sequence: beat.Sequence, Message: messageOf(beat), AcquireTime: &stamp}
	sameHolder := old != nil && old.Holder == beat.Holder
	if sameHolder {
		record.Sequence = max(record.Sequence, old.Sequence)
	}
	if beat.State == peering.LeaseStateReleased {
		record.EndTime = &stamp
		if sameHolder {
			record.AcquireTime = old.AcquireTime
		}
	}
	return record
}

// recordID identifies a record in the lease store. Each record that has not ended got a fresh
// acquireTime, so an ID whose etcd lease has ended is never granted again. It leaves out the
// message, which a replica of the first release drops.
func recordID(record *peering.LeaseRecord) string {
	var acquired int64
	if record.AcquireTime != nil {
		acquired = record.AcquireTime.UnixMicro()
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "%d %d %s %s", acquired, record.Sequence, record.State, record.Holder))
	return hex.EncodeToString(sum[:12])
}
