//go:build e2e

package cloud_test

import (
	"bytes"
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const (
	awsRegion  = "us-east-1"
	awsZone    = awsRegion + "a"
	awsCluster = "e2e"
	// awsSubnet is where the balancers are, and so where their health checks come from.
	awsSubnet = "192.0.2.0/25"
)

// awsAPI is a service's signing name and version, by which moto routes a request.
type awsAPI struct{ name, version string }

var (
	ec2   = awsAPI{"ec2", "2016-11-15"}
	elb   = awsAPI{"elasticloadbalancing", "2012-06-01"}
	elbv2 = awsAPI{"elasticloadbalancing", "2015-12-01"}
)

// moto is an emulated AWS account with one public subnet.
type moto struct {
	url, vpc, subnet, group string
	hook                    atomic.Pointer[func(action string, r *http.Request)]
	lag                     laggingReads
}

// intercept has hook called before each later request reaches moto.
func (m *moto) intercept(hook func(action string, r *http.Request)) { m.hook.Store(&hook) }

func startMoto(t *testing.T) *moto {
	address := framework.StartMoto(t)
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: address})
	proxy.ModifyResponse = func(response *http.Response) error {
		body, err := io.ReadAll(response.Body)
		_ = response.Body.Close()
		body = likeAWS(body)
		response.Body, response.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
		response.Header.Set("Content-Length", strconv.Itoa(len(body)))
		return err
	}
	m := &moto{lag: laggingReads{answers: map[string][]byte{}}}
	proxy.Transport = &m.lag
	front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if hook := m.hook.Load(); hook != nil {
			body, _ := io.ReadAll(r.Body)
			r.Body = io.NopCloser(bytes.NewReader(body))
			form, _ := url.ParseQuery(string(body))
			(*hook)(form.Get("Action"), r)
		}
		proxy.ServeHTTP(w, r)
	}))
	t.Cleanup(front.Close)

	m.url = front.URL
	m.vpc = m.call(t, ec2, "CreateVpc&CidrBlock=192.0.2.0/24", "vpcId")[0]
	m.subnet = m.call(t, ec2, "CreateSubnet&CidrBlock="+awsSubnet+"&VpcId="+m.vpc+"&AvailabilityZone="+awsZone, "subnetId")[0]
	m.group = m.call(t, ec2, "CreateSecurityGroup&GroupName=db&GroupDescription=db&VpcId="+m.vpc, "groupId")[0]
	gateway := m.call(t, ec2, "CreateInternetGateway", "internetGatewayId")[0]
	routes := m.call(t, ec2, "DescribeRouteTables&Filter.1.Name=vpc-id&Filter.1.Value.1="+m.vpc, "routeTableId")[0]
	m.call(t, ec2, "CreateRoute&DestinationCidrBlock=0.0.0.0/0&RouteTableId="+routes+"&GatewayId="+gateway, "")
	m.tag(t, m.subnet)
	m.tag(t, m.group)
	return m
}

var sslPolicy = regexp.MustCompile(`<SslPolicy>[^<]*</SslPolicy>`)

// likeAWS corrects the answers of moto that would change what the provider does.
func likeAWS(body []byte) []byte {
	// moto gives a TCP listener an SslPolicy. The provider then rewrites the listener
	// at every call, which hides the target groups that it fails to update.
	body = sslPolicy.ReplaceAll(body, nil)
	// moto gives a network balancer a classic one's hostname, and the provider tells them apart by it.
	if bytes.Contains(body, []byte("<LoadBalancerArn>")) {
		body = bytes.ReplaceAll(body, []byte("."+awsRegion+".elb."), []byte(".elb."+awsRegion+"."))
	}
	// moto leaves out a new classic balancer's health check, and the provider needs one.
	if bytes.Contains(body, []byte("<LoadBalancerDescriptions>")) && !bytes.Contains(body, []byte("<HealthCheck>")) {
		body = bytes.ReplaceAll(body, []byte("<DNSName>"), []byte("<HealthCheck/><DNSName>"))
	}
	return body
}

// askMoto sends r with the given body. moto forgets which balancer a target group belongs to if a
// listener was moved to it, so a balancer's groups are looked up through its listeners.
func askMoto(r *http.Request, body string) (*http.Response, error) {
	send := func(body string) (*http.Response, error) {
		request := r.Clone(r.Context())
		request.Body, request.ContentLength = io.NopCloser(strings.NewReader(body)), int64(len(body))
		return http.DefaultTransport.RoundTrip(request)
	}
	form, _ := url.ParseQuery(body)
	if form.Get("Action") != "DescribeTargetGroups" || !form.Has("LoadBalancerArn") {
		return send(body)
	}
	form.Set("Action", "DescribeListeners")
	response, err := send(form.Encode())
	if err != nil || response.StatusCode != http.StatusOK {
		return response, err
	}
	defer func() { _ = response.Body.Close() }()
	var listeners struct {
		Groups []string `xml:"DescribeListenersResult>Listeners>member>DefaultActions>member>TargetGroupArn"`
	}
	if err := xml.NewDecoder(response.Body).Decode(&listeners); err != nil {
		return nil, err
	}
	if len(listeners.Groups) == 0 {
		return send(body)
	}
	form = url.Values{"Action": {"DescribeTargetGroups"}, "Version": {elbv2.version}}
	for i, group := range slices.Compact(slices.Sorted(slices.Values(listeners.Groups))) {
		form.Set(fmt.Sprint("TargetGroupArns.member.", i+1), group)
	}
	return send(form.Encode())
}

// query makes a request, and returns the answer's XML.
func (m *moto) query(t *testing.T, api awsAPI, action string) []byte {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, m.url, strings.NewReader("Version="+api.version+"&Action="+action))
	framework.Must(t, err)
	request.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	request.Header.Set("Authorization", fmt.Sprintf("AWS4-HMAC-SHA256 Credential=test/20260101/%s/%s/aws4_request, SignedHeaders=host, Signature=0", awsRegion, api.name))
	response, err := http.DefaultClient.Do(request)
	framework.Must(t, err)
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	if err != nil || response.StatusCode != http.StatusOK {
		t.Fatalf("%s: %s, %v: %s", action, response.Status, err, body)
	}
	return body
}

// call makes a request, and returns the sorted texts of the answer's elements of one name.
func (m *moto) call(t *testing.T, api awsAPI, action, element string) []string {
	t.Helper()
	var texts []string
	for decoder := xml.NewDecoder(bytes.NewReader(m.query(t, api, action))); ; {
		token, err := decoder.Token()
		if errors.Is(err, io.EOF) {
			slices.Sort(texts)
			return texts
		}
		framework.Must(t, err)
		if start, ok := token.(xml.StartElement); ok && start.Name.Local == element {
			var text string
			framework.Must(t, decoder.DecodeElement(&text, &start))
			texts = append(texts, text)
		}
	}
}

func (m *moto) tag(t *testing.T, id string) {
	m.call(t, ec2, "CreateTags&ResourceId.1="+id+"&Tag.1.Key=kubernetes.io/cluster/"+awsCluster+"&Tag.1.Value=owned", "")
}

func (m *moto) runInstance(t *testing.T) string {
	id := m.runUntaggedInstance(t, m.subnet)
	m.tag(t, id)
	return id
}

func (m *moto) runUntaggedInstance(t *testing.T, subnet string) string {
	return m.call(t, ec2, "RunInstances&ImageId=ami-1&MinCount=1&MaxCount=1&InstanceType=m5.large&SubnetId="+subnet+"&SecurityGroupId.1="+m.group, "instanceId")[0]
}

func (m *moto) awaitTargets(t *testing.T, want ...string) {
	t.Helper()
	framework.Eventually(t, "the target group", func() error {
		groups := m.call(t, elbv2, "DescribeTargetGroups", "TargetGroupArn")
		if len(groups) != 1 {
			return fmt.Errorf("the target groups are %v", groups)
		}
		return same(slices.Sorted(slices.Values(want)), m.call(t, elbv2, "DescribeTargetHealth&TargetGroupArn="+url.QueryEscape(groups[0]), "Id"))
	})
}

// resources lists everything that the provider can make.
func (m *moto) resources(t *testing.T) []string {
	return slices.Concat(
		m.call(t, elb, "DescribeLoadBalancers", "DNSName"),
		m.call(t, elbv2, "DescribeLoadBalancers", "DNSName"),
		m.call(t, elbv2, "DescribeTargetGroups", "TargetGroupArn"),
		m.call(t, ec2, "DescribeSecurityGroups", "groupId"),
		m.call(t, ec2, "DescribeSecurityGroups", "fromPort"),
	)
}

// serverOptions adds the settings to the [Global] section of the cloud's file.
func (m *moto) serverOptions(t *testing.T, settings ...string) framework.ServerOptions {
	config := fmt.Sprintf("[Global]\nRegion = %s\nZone = %s\nVPC = %s\nSubnetID = %s\nKubernetesClusterID = %s\n", awsRegion, awsZone, m.vpc, m.subnet, awsCluster)
	config += strings.Join(settings, "\n") + "\n"
	for i, service := range []string{"EC2", "Elastic Load Balancing", "Elastic Load Balancing v2"} {
		config += fmt.Sprintf("[ServiceOverride \"%d\"]\nService = %s\nRegion = %s\nURL = %s\nSigningRegion = %[3]s\nSigningName = %[5]s\n",
			i, service, awsRegion, m.url, []awsAPI{ec2, elb, elbv2}[i].name)
	}
	return framework.ServerOptions{
		Flags: []string{"--cloud-provider=aws", "--cloud-config=" + framework.WriteFile(t, "aws.conf", config)},
		Env: []string{
			"AWS_EC2_METADATA_DISABLED=true", "AWS_ACCESS_KEY_ID=test", "AWS_SECRET_ACCESS_KEY=test",
			"AWS_CONFIG_FILE=/dev/null", "AWS_SHARED_CREDENTIALS_FILE=/dev/null", "AWS_PROFILE=",
		},
	}
}

// awaitListeners waits until each port of a network balancer sends to exactly the
// wanted targets, written as INSTANCE:PORT.
func (m *moto) awaitListeners(t *testing.T, name string, want map[int][]string) {
	t.Helper()
	for _, targets := range want {
		slices.Sort(targets)
	}
	arn := m.call(t, elbv2, "DescribeLoadBalancers&Names.member.1="+name, "LoadBalancerArn")[0]
	framework.Eventually(t, "the listeners' targets", func() error {
		got := map[int][]string{}
		for _, listener := range m.listeners(t, arn) {
			var health struct {
				Targets []struct {
					ID   string `xml:"Id"`
					Port string
				} `xml:"DescribeTargetHealthResult>TargetHealthDescriptions>member>Target"`
			}
			framework.Must(t, xml.Unmarshal(m.query(t, elbv2, "DescribeTargetHealth&TargetGroupArn="+url.QueryEscape(listener.Group)), &health))
			got[listener.Port] = nil
			for _, target := range health.Targets {
				got[listener.Port] = append(got[listener.Port], target.ID+":"+target.Port)
			}
			slices.Sort(got[listener.Port])
		}
		return same(want, got)
	})
}

// awaitSources waits until the instances' security group admits exactly these networks to a port.
func (m *moto) awaitSources(t *testing.T, port int32, want ...string) {
	t.Helper()
	framework.Eventually(t, fmt.Sprint("the rules for port ", port), func() error {
		var described struct {
			Rules []struct {
				Port    int32    `xml:"fromPort"`
				Sources []string `xml:"ipRanges>item>cidrIp"`
			} `xml:"securityGroupInfo>item>ipPermissions>item"`
		}
		framework.Must(t, xml.Unmarshal(m.query(t, ec2, "DescribeSecurityGroups&GroupId.1="+m.group), &described))
		var got []string
		for _, rule := range described.Rules {
			if rule.Port == port {
				got = append(got, rule.Sources...)
			}
		}
		return same(slices.Sorted(slices.Values(want)), slices.Sorted(slices.Values(got)))
	})
}

// listenerCheckedOn returns the port of the listener whose target group has that health check port.
func (m *moto) listenerCheckedOn(t *testing.T, balancerARN, checkPort string) int {
	t.Helper()
	for _, listener := range m.listeners(t, balancerARN) {
		if m.call(t, elbv2, "DescribeTargetGroups&TargetGroupArns.member.1="+url.QueryEscape(listener.Group), "HealthCheckPort")[0] == checkPort {
			return listener.Port
		}
	}
	t.Fatalf("no target group is checked on %s", checkPort)
	return 0
}

type awsListener struct {
	Port  int
	Group string `xml:"DefaultActions>member>TargetGroupArn"`
}

func (m *moto) listeners(t *testing.T, balancerARN string) []awsListener {
	t.Helper()
	var described struct {
		Listeners []awsListener `xml:"DescribeListenersResult>Listeners>member"`
	}
	framework.Must(t, xml.Unmarshal(m.query(t, elbv2, "DescribeListeners&LoadBalancerArn="+url.QueryEscape(balancerARN)), &described))
	return described.Listeners
}
