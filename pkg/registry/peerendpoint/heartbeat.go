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

// refusal returns why a peer's record rules a heartbeat out, if it does.
func refusal(peer *peering.PeerEndpoint, beat peering.PeerLeaseSpec) error {
	record := peer.Status.Lease
	switch {
	case peer.Spec.Lease == nil:
		return apierrors.NewBadRequest(fmt.Sprintf("PeerEndpoint %q takes no heartbeats: set its spec.lease first", peer.Name))
	case record == nil:
		return nil
	case beat.Holder == record.Holder && beat.Sequence != 0 && beat.Sequence < record.Sequence:
		// Before takeOver, which a delayed first heartbeat still has set.
		return conflict(peer, v1alpha1.CauseStaleSequence, "spec.sequence",
			fmt.Sprintf("heartbeat %d arrived after heartbeat %d", beat.Sequence, record.Sequence))
	case beat.TakeOver:
		return nil
	case record.State == peering.LeaseStateReleased && !repeats(record, beat):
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

// repeats reports whether a heartbeat says nothing that the record does not.
func repeats(record *peering.LeaseRecord, beat peering.PeerLeaseSpec) bool {
	return record != nil && record.Holder == beat.Holder && record.State == beat.State
}

// nextRecord returns the record that an accepted heartbeat puts in place of old.
func nextRecord(old *peering.LeaseRecord, beat peering.PeerLeaseSpec, now time.Time) *peering.LeaseRecord {
	stamp := metav1.NewMicroTime(now.Truncate(time.Microsecond))
	record := &peering.LeaseRecord{Holder: beat.Holder, State: beat.State, Sequence: beat.Sequence, AcquireTime: &stamp}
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

// tenure names a record. Every held record has a new acquireTime, so a tenure
// that has ended is never granted again.
func tenure(record *peering.LeaseRecord) string {
	var acquired int64
	if record.AcquireTime != nil {
		acquired = record.AcquireTime.UnixMicro()
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "%d %d %s %s", acquired, record.Sequence, record.State, record.Holder))
	return hex.EncodeToString(sum[:12])
}
