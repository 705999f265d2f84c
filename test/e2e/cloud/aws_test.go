//go:build e2e

package cloud_test

import (
	"context"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

func TestCloudAWSFollowsPeersAndLeavesNothing(t *testing.T) {
	t.Parallel()
	aws := startMoto(t)
	s := server{framework.StartServer(t, aws.serverOptions(t))}
	instances := map[int]string{}
	awsPeer := func(n int) *v1alpha1.PeerEndpoint {
		instances[n] = aws.runInstance(t)
		peer := newPeer(n)
		peer.Spec.ProviderID = "aws:///" + awsZone + "/" + instances[n]
		return peer
	}
	for n := 1; n <= 3; n++ {
		s.createPeer(t, awsPeer(n))
	}
	s.createPeer(t, newPeer(9))
	before := aws.resources(t)

	binding := newBinding("db")
	binding.Spec.Parameters = map[string]string{typeKey: "nlb"}
	binding.Spec.DrainTimeoutSeconds = new(int32(1))
	// Only one peer will have a lease. By default, when every leased peer is lost, the server
	// suspects its own connectivity and keeps them as backends.
	binding.Spec.OnLivenessLoss = v1alpha1.LivenessLossRemoveBackends
	s.createBinding(t, binding)
	ingress := s.awaitBinding(t, "db", "Ready=True/Ready").Status.Ingress
	framework.Must(t, same([]v1alpha1.Ingress{{Hostname: aws.call(t, elbv2, "DescribeLoadBalancers", "DNSName")[0]}}, ingress))
	framework.Must(t, same([]string{"network"}, aws.call(t, elbv2, "DescribeLoadBalancers", "Type")))
	framework.Must(t, same([]string{"5432"}, aws.call(t, elbv2, "DescribeTargetGroups", "Port")))
	aws.awaitTargets(t, instances[1], instances[2], instances[3])
	s.awaitSkipped(t, "db", map[string]string{"db-9": v1alpha1.ReasonNoProviderID})
	s.awaitInstance(t, "db-1", &v1alpha1.InstanceStatus{Zone: awsZone, Region: awsRegion, Type: "m5.large"})

	t.Log("A peer joins, and then falls silent.")
	joiner := awsPeer(4)
	joiner.Spec.Lease = &v1alpha1.LeasePolicy{DurationSeconds: 2}
	s.createPeer(t, joiner)
	heartbeats := framework.StartLoad(t, 4, func(context.Context) (string, error) {
		return "", s.heartbeat(t, "db-4", v1alpha1.LeaseStateReady)
	})
	aws.awaitTargets(t, instances[1], instances[2], instances[3], instances[4])
	heartbeats.Stop()
	s.awaitPeer(t, "db-4", "Ready=False/LeaseExpired")
	aws.awaitTargets(t, instances[1], instances[2], instances[3])

	t.Log("Stopped and terminated machines are gone.")
	stopped, terminated := awsPeer(5), awsPeer(6)
	aws.call(t, ec2, "StopInstances&InstanceId.1="+instances[5], "")
	aws.call(t, ec2, "TerminateInstances&InstanceId.1="+instances[6], "")
	for _, peer := range []*v1alpha1.PeerEndpoint{stopped, terminated} {
		peer.Spec.Lease = &v1alpha1.LeasePolicy{DurationSeconds: 60}
		s.createPeer(t, peer)
		s.awaitPeer(t, peer.Name, "Ready=False/InstanceGone")
	}

	t.Log("The type is edited, which AWS cannot follow. A drain still reaches the balancer.")
	s.patchBinding(t, "db", `{"spec": {"parameters": {"`+typeKey+`": null}}}`)
	s.awaitBinding(t, "db", "Accepted=False/Unsupported")
	s.patchPeer(t, "db-3", `{"spec": {"drain": true}}`)
	s.awaitPeer(t, "db-3", "Drained=True/Drained")
	aws.awaitTargets(t, instances[1], instances[2])

	if same(before, aws.resources(t)) == nil {
		t.Fatal("the balancer does not show among the account's resources")
	}
	s.deleteBinding(t, "db")
	framework.Must(t, same(before, aws.resources(t)))
}
