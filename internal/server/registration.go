package server

import (
	"context"
	"net"
	"strconv"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/peer-apiserver/peer-apiserver/internal/version"
	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/pkg/heartbeat"
)

const (
	replicaLeaseSeconds = 15
	// replicaLingerSeconds keeps the record of a replica that has gone, so that what
	// only it served answers 503 and not 404 while it restarts.
	replicaLingerSeconds = 3600
)

// self is this replica's PeerEndpoint. It is named after its address, which is
// unique among replicas and the same after a restart.
func (s *Server) self() *v1alpha1.PeerEndpoint {
	ip, port := s.options.PeerAdvertiseIP, s.options.PeerAdvertisePort
	if port == 0 {
		port = s.options.API.SecureServing.BindPort
	}
	return &v1alpha1.PeerEndpoint{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: systemNamespace,
			Name:      replicaName(ip, port),
			Labels:    map[string]string{v1alpha1.LabelRole: v1alpha1.RolePeerAPIServer},
		},
		Spec: v1alpha1.PeerEndpointSpec{
			Addresses: []string{ip.String()},
			Ports:     []v1alpha1.PeerPort{{Name: "https", Port: int32(port), Protocol: v1alpha1.ProtocolTCP}},
			Version:   version.String(),
			APIs:      []v1alpha1.PeerAPI{{Group: v1alpha1.GroupName, Version: v1alpha1.SchemeGroupVersion.Version, Resources: s.resources}},
			Lease: &v1alpha1.LeasePolicy{
				DurationSeconds:           replicaLeaseSeconds,
				DeleteAfterExpirySeconds:  ptr.To[int32](replicaLingerSeconds),
				DeleteAfterReleaseSeconds: ptr.To[int32](replicaLingerSeconds),
			},
		},
	}
}

func replicaName(ip net.IP, port int) string {
	return "peer-apiserver-" + strings.NewReplacer(".", "-", ":", "-").Replace(ip.String()) + "-" + strconv.Itoa(port)
}

func (s *Server) addRegistration() error {
	beat, err := heartbeat.New(heartbeat.Config{
		Client:       s.loopback.PeeringV1alpha1().PeerEndpoints(systemNamespace),
		Peer:         s.self(),
		Registration: heartbeat.Replace,
	})
	if err != nil {
		return err
	}
	s.tasks = append(s.tasks, func(ctx context.Context) {
		if s.WaitReady(ctx) != nil {
			return
		}
		if err := beat.Run(ctx); err != nil {
			klog.FromContext(ctx).Error(err, "This replica is no longer registered; do two have the same --peer-advertise-ip and port?")
		}
	})
	return nil
}
