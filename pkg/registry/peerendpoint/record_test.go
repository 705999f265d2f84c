package peerendpoint

import (
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering"
)

func TestRecordIDsMatchThoseOfEarlierReleases(t *testing.T) {
	acquired := metav1.NewMicroTime(time.UnixMicro(1700000000000001))
	record := &peering.LeaseRecord{Holder: "holder", State: peering.LeaseStateReady, Sequence: 3, AcquireTime: &acquired}
	if got, want := recordID(record), "4befc07c78879a4a06949fd0"; got != want {
		t.Errorf("got %s, want %s: a new replica could not revoke what an old one granted", got, want)
	}
}
