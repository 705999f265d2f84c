//go:build e2e

package cloud_test

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/peer-apiserver/peer-apiserver/pkg/apis/peering/v1alpha1"
	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const readLag = 2 * time.Second

// laggingReads makes moto eventually consistent, as AWS is.
type laggingReads struct {
	mu    sync.Mutex
	write string
	reads []string
	until time.Time
	// answers has the last good answer to each request, by its body.
	answers map[string][]byte
}

// after makes the read actions return their earlier answers for readLag after each write
// action.
func (l *laggingReads) after(write string, reads ...string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.write, l.reads, l.until = write, reads, time.Time{}
}

func (l *laggingReads) RoundTrip(r *http.Request) (*http.Response, error) {
	// Only the server's requests lag, not the test's own.
	if !strings.Contains(r.UserAgent(), "aws-sdk-go") {
		return http.DefaultTransport.RoundTrip(r)
	}
	request, err := io.ReadAll(r.Body)
	if err != nil {
		return nil, err
	}
	response, err := askMoto(r, string(request))
	if err != nil || response.StatusCode != http.StatusOK && response.StatusCode != http.StatusBadRequest {
		return response, err
	}
	answer, err := io.ReadAll(response.Body)
	_ = response.Body.Close()
	form, _ := url.ParseQuery(string(request))

	l.mu.Lock()
	defer l.mu.Unlock()
	switch earlier, known := l.answers[string(request)]; {
	case form.Get("Action") == l.write:
		l.until = time.Now().Add(readLag)
	case known && slices.Contains(l.reads, form.Get("Action")) && time.Now().Before(l.until):
		answer, response.StatusCode = earlier, http.StatusOK
	case response.StatusCode == http.StatusOK:
		l.answers[string(request)] = answer
	}
	response.Body = io.NopCloser(bytes.NewReader(answer))
	return response, err
}

func TestCloudAWSCopesWithReadsThatLag(t *testing.T) {
	t.Parallel()
	aws := startMoto(t)
	s := startWithoutResync(t, aws.serverOptions(t))

	for i, test := range []struct {
		name string
		run  func(awsCase)
	}{
		{"NewTarget", newTargetIsListedLate},
		{"MovedListener", movedListenerIsListedLate},
		{"ReplacedListener", deletedListenerIsStillListed},
		{"RemovedRule", removedRuleIsStillListed},
	} {
		t.Run(test.name, func(t *testing.T) {
			defer aws.lag.after("")
			test.run(awsCase{T: t, server: s, aws: aws, app: strings.ToLower(test.name), port: int32(6000 + 10*i)})
		})
	}
}

func secondListenerTo(port int32) func(*v1alpha1.LBBindingSpec) {
	return func(spec *v1alpha1.LBBindingSpec) {
		spec.Ports = append(spec.Ports, v1alpha1.BindingPort{Name: "second", Port: 81, TargetPort: new(intstr.FromInt32(port))})
	}
}

func newTargetIsListedLate(c awsCase) {
	a := c.addPeer("a")
	name := c.addBinding("lb", secondListenerTo(c.port))
	balancer := c.awaitReady(name)

	c.aws.lag.after("RegisterTargets", "DescribeTargetHealth")
	b := c.addPeer("b")
	c.aws.awaitListeners(c.T, balancer, map[int][]string{80: targets(c.port, a, b), 81: targets(c.port, a, b)})
	c.awaitSkipped(c.T, name, nil)
}

func movedListenerIsListedLate(c awsCase) {
	a := c.addPeer("a")
	name := c.addBinding("lb", nil)
	balancer := c.awaitReady(name)
	arn := c.aws.call(c.T, elbv2, "DescribeLoadBalancers&Names.member.1="+balancer, "LoadBalancerArn")[0]
	listeners := func() []string {
		return c.aws.call(c.T, elbv2, "DescribeListeners&LoadBalancerArn="+arn, "ListenerArn")
	}
	before := listeners()

	c.aws.lag.after("ModifyListener", "DescribeListeners", "DescribeTargetGroups")
	c.patchBinding(c.T, name, fmt.Sprintf(`{"spec": {"ports": [{"port": 80, "targetPort": %d}]}}`, c.port+1))
	c.awaitReady(name)
	c.aws.awaitListeners(c.T, balancer, map[int][]string{80: targets(c.port+1, a)})
	framework.Must(c.T, same(before, listeners()))
}

func deletedListenerIsStillListed(c awsCase) {
	groups := len(c.aws.call(c.T, elbv2, "DescribeTargetGroups", "TargetGroupArn"))
	c.aws.lag.after("DeleteListener", "DescribeListeners", "DescribeTargetGroups")
	listenerMovesToAPortInUse(c)
	framework.Must(c.T, same(groups+2, len(c.aws.call(c.T, elbv2, "DescribeTargetGroups", "TargetGroupArn"))))
}

func removedRuleIsStillListed(c awsCase) {
	c.addPeer("a")
	first := c.addBinding("first", nil)
	c.awaitReady(first)
	c.awaitReady(c.addBinding("second", nil))

	c.aws.lag.after("RevokeSecurityGroupIngress", "DescribeSecurityGroups")
	c.deleteBinding(c.T, first)
	c.aws.awaitSources(c.T, c.port, office, awsSubnet)
}
