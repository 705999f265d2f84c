package replicas

import (
	"net"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/peer-apiserver/peer-apiserver/internal/apilevel"
	"github.com/peer-apiserver/peer-apiserver/internal/server/options"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
)

func TestJoinURLsListLiveReplicasAndThoseThatMayBeRestarting(t *testing.T) {
	replica := func(address, level string, lease *v1alpha1.LeaseRecord) v1alpha1.PeerEndpoint {
		return v1alpha1.PeerEndpoint{
			ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{apilevel.Annotation: level}},
			Spec:       v1alpha1.PeerEndpointSpec{Addresses: []string{address}, Ports: []v1alpha1.PeerPort{{Port: 8443}}},
			Status:     v1alpha1.PeerEndpointStatus{Lease: lease},
		}
	}
	live := &v1alpha1.LeaseRecord{Holder: "h", State: v1alpha1.LeaseStateReady}
	ended := func(state v1alpha1.LeaseState, ago time.Duration) *v1alpha1.LeaseRecord {
		return &v1alpha1.LeaseRecord{Holder: "h", State: state, EndTime: new(metav1.NewMicroTime(time.Now().Add(-ago)))}
	}
	others := []v1alpha1.PeerEndpoint{
		replica("2001:db8::2", "2/h", live),
		replica("192.0.2.3", "3/h", live),
		replica("192.0.2.4", "", live),
		replica("192.0.2.5", "2/before-a-rollback", live),
		replica("192.0.2.1", "2/h", ended(v1alpha1.LeaseStateReady, 30*time.Minute)),
		replica("192.0.2.6", "2/h", ended(v1alpha1.LeaseStateReady, time.Minute)),
		replica("192.0.2.7", "2/h", ended(v1alpha1.LeaseStateReleased, time.Second)),
		replica("192.0.2.8", "", nil),
	}
	config := &options.Config{Options: options.Options{PeerAdvertiseIP: net.ParseIP("192.0.2.9"), PeerAdvertisePort: 443}}
	urls := NewJoinURLs(config)
	if token, grant := urls.Current(), urls.Complete(); len(token) != 1 || grant != nil {
		t.Errorf("a replica that is starting puts %q in a token and %q in a grant", token, grant)
	}
	urls.SetOthers(others)
	want := []string{"https://192.0.2.9:443", "https://192.0.2.3:8443", "https://[2001:db8::2]:8443", "https://192.0.2.6:8443", "https://192.0.2.7:8443"}
	if diff := cmp.Diff(want, urls.Complete()); diff != "" {
		t.Error(diff)
	}
	urls.SetOthers(slices.Repeat(others, 20))
	if got := len(urls.Current()); got != options.MaxJoinURLs {
		t.Errorf("forty replicas give %d URLs", got)
	}

	config.JoinURLs = []string{"https://peers.example.com/"}
	urls = NewJoinURLs(config)
	urls.SetOthers(others)
	if diff := cmp.Diff([]string{"https://peers.example.com"}, urls.Current()); diff != "" {
		t.Error(diff)
	}
}
