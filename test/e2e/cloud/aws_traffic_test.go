//go:build e2e

package cloud_test

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const (
	typeKey      = "service.beta.kubernetes.io/aws-load-balancer-type"
	internalKey  = "service.beta.kubernetes.io/aws-load-balancer-internal"
	subnetsKey   = "service.beta.kubernetes.io/aws-load-balancer-subnets"
	checkPortKey = "service.beta.kubernetes.io/aws-load-balancer-healthcheck-port"

	office = "198.51.100.0/24"
	branch = "203.0.113.0/24"
)

// TestCloudAWSTrafficMatchesStatus covers the cases in which the upstream provider
// reports success and traffic is wrong. They share an account, each on its own backend ports.
func TestCloudAWSTrafficMatchesStatus(t *testing.T) {
	t.Parallel()
	aws := startMoto(t)
	s := startWithoutResync(t, aws.serverOptions(t))

	for i, test := range []struct {
		name string
		run  func(awsCase)
	}{
		{"ListenersOnOneBackendPort", listenersOnOneBackendPort},
		{"ListenerMovesToAPortInUse", listenerMovesToAPortInUse},
		{"SharedSecurityGroupRule", sharedSecurityGroupRule},
		{"OpenToEveryone", openToEveryone},
		{"InstancesThatGetNoTraffic", instancesThatGetNoTraffic},
		{"SettingsFixedAtCreation", settingsFixedAtCreation},
		{"BalancerWithAnotherScheme", balancerWithAnotherScheme},
		{"IPv6SourceRanges", ipv6SourceRanges},
		{"ClassicBalancer", classicBalancer},
		{"ExampleInTheDocs", exampleInTheDocs},
		{"BindingBeforeItsPeers", bindingBeforeItsPeers},
	} {
		t.Run(test.name, func(t *testing.T) {
			test.run(awsCase{T: t, server: s, aws: aws, app: strings.ToLower(test.name), port: int32(6000 + 10*i)})
		})
	}
}

// With its own security group, a balancer takes minutes to delete after its rules are gone.
func TestCloudAWSRestoresRulesDuringASlowDelete(t *testing.T) {
	t.Parallel()
	aws := startMoto(t)
	released := make(chan struct{})
	release := sync.OnceFunc(func() { close(released) })
	defer release()
	aws.intercept(func(action string, _ *http.Request) {
		if action == "DeleteSecurityGroup" {
			<-released
		}
	})
	c := awsCase{T: t, server: startWithoutResync(t, aws.serverOptions(t, "NLBSecurityGroupMode = Managed")), aws: aws, app: "db", port: 5432}
	c.addPeer("a")
	first := c.addBinding("first", nil)
	c.awaitReady(first)
	second := c.awaitReady(c.addBinding("second", nil))

	framework.Must(t, c.Peering.LBBindings(namespace).Delete(t.Context(), first, metav1.DeleteOptions{}))
	framework.Eventually(t, "the second balancer to make the rule", func() error {
		return mentions(strings.Join(aws.call(t, ec2, "DescribeSecurityGroups&GroupId.1="+aws.group, "description"), " "), "client="+second)
	})
	aws.awaitSources(t, c.port, office, awsSubnet)
	c.awaitBinding(t, first, "Programmed=False/Deleting")
	release()
	c.awaitNoBinding(t, first)
}

func TestCloudAWSUsesTheConfiguredRoleForEveryRequest(t *testing.T) {
	t.Parallel()
	aws := startMoto(t)
	instance := aws.runInstance(t)
	aws.intercept(func(action string, r *http.Request) {
		if action != "AssumeRole" && strings.Contains(r.Header.Get("Authorization"), "Credential=test/") {
			t.Errorf("%s was signed with the server's own key", action)
		}
	})
	options := aws.serverOptions(t, "RoleARN = arn:aws:iam::123456789012:role/balancers")
	options.Env = append(options.Env, "AWS_ENDPOINT_URL_STS="+aws.url)
	c := awsCase{T: t, server: startWithoutResync(t, options), aws: aws, app: "db", port: 5432}
	c.addPeerOn("a", "aws:///"+awsZone+"/"+instance)
	c.awaitNotDegraded(c.addBinding("lb", nil))
}

// startWithoutResync starts a server that cannot leave a repair to the periodic resync.
func startWithoutResync(t *testing.T, options framework.ServerOptions) server {
	options.Flags = append(options.Flags, "--resync-period=1h")
	return server{framework.StartServer(t, options)}
}

// awsCase makes peers and bindings that select only each other.
type awsCase struct {
	*testing.T
	server
	aws *moto
	app string
	// port and the nine after it are the case's backend ports.
	port int32
}

func (c awsCase) name(suffix string) string { return c.app + "-" + suffix }

func (c awsCase) addPeerOn(suffix, providerID string) {
	c.Helper()
	// Peers of one binding need addresses of their own.
	peer := newPeer(int(suffix[0]))
	peer.Name, peer.Labels = c.name(suffix), map[string]string{"app": c.app}
	peer.Spec.ProviderID, peer.Spec.Ports[0].Port = providerID, c.port
	// Otherwise the zone arrives later from the cloud, and the extra call repairs a balancer by luck.
	peer.Spec.Zone = awsZone
	c.createPeer(c.T, peer)
}

// addPeer returns the ID of the peer's instance.
func (c awsCase) addPeer(suffix string) string {
	c.Helper()
	id := c.aws.runInstance(c.T)
	c.addPeerOn(suffix, "aws:///"+awsZone+"/"+id)
	return id
}

func (c awsCase) drain(suffix string) {
	c.Helper()
	c.patchPeer(c.T, c.name(suffix), `{"spec": {"drain": true}}`)
}

// addBinding creates a binding for a network balancer on port 80 that admits the office range.
// edit, if not nil, changes the spec first.
func (c awsCase) addBinding(suffix string, edit func(*v1alpha1.LBBindingSpec)) string {
	c.Helper()
	binding := newBinding(c.name(suffix))
	binding.Spec.PeerSelector.MatchLabels = map[string]string{"app": c.app}
	binding.Spec.Ports[0].Name, binding.Spec.Ports[0].Port = "first", 80
	binding.Spec.Parameters = map[string]string{typeKey: "nlb"}
	binding.Spec.SourceRanges = []string{office}
	if edit != nil {
		edit(&binding.Spec)
	}
	c.createBinding(c.T, binding)
	return binding.Name
}

// awaitReady returns the name of the binding's balancer.
func (c awsCase) awaitReady(name string) string {
	c.Helper()
	return c.awaitBinding(c.T, name, "Ready=True/Ready").Status.LoadBalancerID
}

// awaitMessage waits for a condition, written as Type=Status/Reason, whose message has all the words.
func (c awsCase) awaitMessage(name, condition string, words ...string) {
	c.Helper()
	kind, _, _ := strings.Cut(condition, "=")
	framework.Eventually(c.T, name+" to say why", func() error {
		return mentions(meta.FindStatusCondition(c.awaitBinding(c.T, name, condition).Status.Conditions, kind).Message, words...)
	})
}

func (c awsCase) awaitDegraded(name string, words ...string) {
	c.Helper()
	c.awaitMessage(name, "Degraded=True/ProviderDegraded", words...)
}

func (c awsCase) awaitNotDegraded(name string) {
	c.Helper()
	framework.Eventually(c.T, name+" not to be Degraded", func() error {
		return same(nil, meta.FindStatusCondition(c.awaitBinding(c.T, name, "Ready=True/Ready").Status.Conditions, v1alpha1.ConditionDegraded))
	})
}

func (c awsCase) setParameter(name, key, valueJSON string) {
	c.Helper()
	c.patchBinding(c.T, name, fmt.Sprintf(`{"spec": {"parameters": {%q: %s}}}`, key, valueJSON))
}

func mentions(message string, words ...string) error {
	for _, word := range words {
		if !strings.Contains(message, word) {
			return fmt.Errorf("%q does not mention %q", message, word)
		}
	}
	return nil
}

func targets(port int32, instances ...string) []string {
	var all []string
	for _, id := range instances {
		all = append(all, fmt.Sprintf("%s:%d", id, port))
	}
	return all
}

// A named targetPort has no number until a peer gives it one, so the first peer moves the listener.
func bindingBeforeItsPeers(c awsCase) {
	name := c.addBinding("lb", nil)
	balancer := c.awaitBinding(c.T, name, "Programmed=True/Programmed").Status.LoadBalancerID
	a := c.addPeer("a")
	c.aws.awaitListeners(c.T, balancer, map[int][]string{80: targets(c.port, a)})
	b := c.addPeer("b")
	c.aws.awaitListeners(c.T, balancer, map[int][]string{80: targets(c.port, a, b)})
	c.deleteBinding(c.T, name)
}

func listenersOnOneBackendPort(c awsCase) {
	a, b := c.addPeer("a"), c.addPeer("b")
	name := c.addBinding("lb", secondListenerTo(c.port))
	balancer := c.awaitReady(name)
	c.aws.awaitListeners(c.T, balancer, map[int][]string{80: targets(c.port, a, b), 81: targets(c.port, a, b)})

	d := c.addPeer("d")
	c.drain("a")
	c.aws.awaitListeners(c.T, balancer, map[int][]string{80: targets(c.port, b, d), 81: targets(c.port, b, d)})
	c.awaitNotDegraded(name)

	c.Log("A new health check reaches only one target group, until the other is removed.")
	c.setParameter(name, checkPortKey, fmt.Sprintf(`"%d"`, c.port+1))
	c.awaitDegraded(name, "80 and 81", "health check")
	arn := c.aws.call(c.T, elbv2, "DescribeLoadBalancers&Names.member.1="+balancer, "LoadBalancerArn")[0]
	// Removing the listener whose group upstream updates is the hard case, so take that one.
	c.patchBinding(c.T, name, fmt.Sprintf(`{"spec": {"ports": [{"port": %d, "targetPort": "pg"}]}}`, c.aws.listenerCheckedOn(c.T, arn, "traffic-port")))
	c.awaitNotDegraded(name)
	framework.Must(c.T, same([]string{fmt.Sprint(c.port + 1)}, c.aws.call(c.T, elbv2, "DescribeTargetGroups&LoadBalancerArn="+arn, "HealthCheckPort")))
}

func listenerMovesToAPortInUse(c awsCase) {
	a := c.addPeer("a")
	name := c.addBinding("lb", secondListenerTo(c.port+1))
	balancer := c.awaitReady(name)
	c.aws.awaitListeners(c.T, balancer, map[int][]string{80: targets(c.port, a), 81: targets(c.port+1, a)})

	c.patchBinding(c.T, name, `{"spec": {"ports": [{"name": "first", "port": 80, "targetPort": "pg"}, {"name": "second", "port": 81, "targetPort": "pg"}]}}`)
	c.awaitReady(name)
	c.aws.awaitListeners(c.T, balancer, map[int][]string{80: targets(c.port, a), 81: targets(c.port, a)})
}

func sharedSecurityGroupRule(c awsCase) {
	c.addPeer("a")
	first := c.addBinding("first", nil)
	c.awaitReady(first)
	second := c.addBinding("second", nil)
	c.awaitReady(second)
	c.aws.awaitSources(c.T, c.port, office, awsSubnet)

	c.Log("The balancer that made the rules is deleted.")
	c.deleteBinding(c.T, first)
	c.aws.awaitSources(c.T, c.port, office, awsSubnet)

	c.Log("The balancer that has them now gets other ranges. Each then admits the other's clients.")
	third := c.addBinding("third", nil)
	thirdBalancer := c.awaitReady(third)
	c.patchBinding(c.T, second, `{"spec": {"sourceRanges": ["`+branch+`"]}}`)
	secondBalancer := c.awaitReady(second)
	c.aws.awaitSources(c.T, c.port, office, branch, awsSubnet)
	c.awaitDegraded(third, c.aws.group, branch, secondBalancer)
	c.awaitDegraded(second, c.aws.group, office, thirdBalancer)

	c.Log("It loses its last peer.")
	c.patchBinding(c.T, second, `{"spec": {"peerSelector": {"matchLabels": {"app": "none"}}}}`)
	c.awaitBinding(c.T, second, "Ready=False/NoReadyBackends")
	c.aws.awaitSources(c.T, c.port, office, awsSubnet)
	c.awaitNotDegraded(third)

	c.deleteBinding(c.T, third)
	c.aws.awaitSources(c.T, c.port)
}

func openToEveryone(c awsCase) {
	c.addPeer("a")
	name := c.addBinding("lb", func(spec *v1alpha1.LBBindingSpec) {
		spec.SourceRanges, spec.Parameters[internalKey] = nil, "true"
	})
	c.awaitReady(name)
	c.aws.awaitSources(c.T, c.port, "0.0.0.0/0")
	c.awaitDegraded(name, "spec.sourceRanges", "0.0.0.0/0", fmt.Sprint(c.port))

	c.patchBinding(c.T, name, `{"spec": {"sourceRanges": ["0.0.0.0/0"]}}`)
	c.awaitNotDegraded(name)
	c.patchBinding(c.T, name, `{"spec": {"sourceRanges": ["`+office+`"]}}`)
	c.aws.awaitSources(c.T, c.port, office, awsSubnet)
}

func instancesThatGetNoTraffic(c awsCase) {
	untagged := c.aws.runUntaggedInstance(c.T, c.aws.subnet)
	c.addPeerOn("untagged", "aws:///"+awsZone+"/"+untagged)
	const otherZone = awsRegion + "b"
	subnet := c.aws.call(c.T, ec2, "CreateSubnet&CidrBlock=192.0.2.128/25&VpcId="+c.aws.vpc+"&AvailabilityZone="+otherZone, "subnetId")[0]
	// The provider puts no balancer in another cluster's subnet.
	c.aws.call(c.T, ec2, "CreateTags&ResourceId.1="+subnet+"&Tag.1.Key=kubernetes.io/cluster/other&Tag.1.Value=owned", "")
	far := c.aws.runUntaggedInstance(c.T, subnet)
	c.aws.tag(c.T, far)
	c.addPeerOn("far", "aws:///"+otherZone+"/"+far)
	c.addPeerOn("malformed", "aws:///"+awsZone+"/db-1")

	name := c.addBinding("lb", nil)
	c.awaitSkipped(c.T, name, map[string]string{c.name("far"): "NotInBalancer", c.name("malformed"): "NotInBalancer", c.name("untagged"): "NotInBalancer"})
	skipped := c.awaitBinding(c.T, name, "Ready=False/NoReadyBackends").Status.Skipped
	framework.Must(c.T, mentions(skipped[0].Message, far, otherZone, awsZone))
	framework.Must(c.T, mentions(skipped[1].Message, "db-1", "INSTANCE-ID"))
	framework.Must(c.T, mentions(skipped[2].Message, untagged, "kubernetes.io/cluster/"+awsCluster))

	c.Log("Once the instance is tagged, the next call takes it in.")
	c.aws.tag(c.T, untagged)
	c.drain("far")
	c.awaitSkipped(c.T, name, map[string]string{c.name("malformed"): "NotInBalancer"})
	c.aws.awaitListeners(c.T, c.awaitReady(name), map[int][]string{80: targets(c.port, untagged)})
}

func settingsFixedAtCreation(c awsCase) {
	a := c.addPeer("a")
	name := c.addBinding("lb", nil)
	balancer := c.awaitReady(name)

	c.setParameter(name, internalKey, `"true"`)
	c.awaitMessage(name, "Accepted=False/Unsupported", internalKey, "internet-facing")
	b := c.addPeer("b")
	c.aws.awaitListeners(c.T, balancer, map[int][]string{80: targets(c.port, a, b)})
	c.setParameter(name, internalKey, `"false"`)
	c.awaitNotDegraded(name)

	c.setParameter(name, subnetsKey, `"`+c.aws.subnet+`"`)
	c.awaitMessage(name, "Accepted=False/Unsupported", subnetsKey)
}

// balancerWithAnotherScheme is also the state in which the first release left a binding whose scheme was edited.
func balancerWithAnotherScheme(c awsCase) {
	a := c.addPeer("a")
	name := c.addBinding("lb", func(spec *v1alpha1.LBBindingSpec) { spec.DeletionPolicy = v1alpha1.DeletionPolicyRetain })
	balancer := c.awaitReady(name)
	c.deleteBinding(c.T, name)

	c.addBinding("lb", func(spec *v1alpha1.LBBindingSpec) { spec.Parameters[internalKey] = "true" })
	c.awaitDegraded(name, internalKey, "is internet-facing")
	b := c.addPeer("b")
	c.aws.awaitListeners(c.T, balancer, map[int][]string{80: targets(c.port, a, b)})

	c.setParameter(name, internalKey, "null")
	c.awaitNotDegraded(name)
}

func ipv6SourceRanges(c awsCase) {
	const ipv6 = "2001:db8::/32"
	c.addPeer("a")
	name := c.addBinding("lb", func(spec *v1alpha1.LBBindingSpec) { spec.SourceRanges = []string{ipv6} })
	c.awaitMessage(name, "Accepted=False/Unsupported", "spec.sourceRanges", "IPv6")
	c.aws.awaitSources(c.T, c.port)

	c.patchBinding(c.T, name, `{"spec": {"sourceRanges": ["`+ipv6+`", "`+office+`"]}}`)
	c.awaitReady(name)
	c.awaitDegraded(name, ipv6)
	c.aws.awaitSources(c.T, c.port, office, awsSubnet)

	c.Log("An edit that leaves only IPv6 is refused, and opens nothing.")
	c.patchBinding(c.T, name, `{"spec": {"sourceRanges": ["`+ipv6+`"]}}`)
	c.awaitMessage(name, "Accepted=False/Unsupported", "spec.sourceRanges", "IPv6")
	c.aws.awaitSources(c.T, c.port, office, awsSubnet)
}

func classicBalancer(c awsCase) {
	a := c.addPeer("a")
	c.addPeerOn("untagged", "aws:///"+awsZone+"/"+c.aws.runUntaggedInstance(c.T, c.aws.subnet))
	name := c.addBinding("lb", func(spec *v1alpha1.LBBindingSpec) { spec.Parameters = nil })
	balancer := c.awaitReady(name)
	c.awaitSkipped(c.T, name, map[string]string{c.name("untagged"): "NotInBalancer"})
	framework.Must(c.T, same([]string{a}, c.aws.call(c.T, elb, "DescribeLoadBalancers&LoadBalancerNames.member.1="+balancer, "InstanceId")))
	c.awaitNotDegraded(name)

	c.setParameter(name, internalKey, `"true"`)
	c.awaitMessage(name, "Accepted=False/Unsupported", internalKey)
}

func exampleInTheDocs(c awsCase) {
	example := framework.CodeUnder(c.T, "docs/cloud.md", "Turn it on", "yaml")[0]
	bindingText, peerText, _ := strings.Cut(example, "---\n")
	binding, peer := &v1alpha1.LBBinding{}, &v1alpha1.PeerEndpoint{}
	framework.Must(c.T, yaml.UnmarshalStrict([]byte(bindingText), binding))
	framework.Must(c.T, yaml.UnmarshalStrict([]byte(peerText), peer))
	peer.Spec.ProviderID = "aws:///" + awsZone + "/" + c.aws.runInstance(c.T)
	c.createPeer(c.T, peer)
	c.createBinding(c.T, binding)

	balancer := c.awaitReady(binding.Name)
	framework.Must(c.T, same([]string{"internal"}, c.aws.call(c.T, elbv2, "DescribeLoadBalancers&Names.member.1="+balancer, "Scheme")))
	c.aws.awaitSources(c.T, 5432, "192.0.2.0/24", awsSubnet)
	c.awaitNotDegraded(binding.Name)
}
