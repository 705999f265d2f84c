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
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/peer-apiserver/peer-apiserver/test/e2e/framework"
)

const (
	awsRegion  = "us-east-1"
	awsZone    = awsRegion + "a"
	awsCluster = "e2e"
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
}

func startMoto(t *testing.T) *moto {
	port := framework.FreePort()
	address := framework.HostPort(framework.Loopback, port)
	process := framework.Start(t, framework.Command{
		Path: framework.Tool(t, "moto_server", ""),
		Args: []string{"--host", framework.Loopback, "--port", strconv.Itoa(port)},
		Env:  []string{"MOTO_EC2_LOAD_DEFAULT_AMIS=false"},
	})
	process.Await(t, "moto to listen", func() error { return framework.Dial(address) })

	// moto gives a network balancer a classic one's hostname, and the provider tells them apart by it.
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: address})
	proxy.ModifyResponse = func(response *http.Response) error {
		body, err := io.ReadAll(response.Body)
		_ = response.Body.Close()
		response.Body = io.NopCloser(bytes.NewReader(bytes.ReplaceAll(body, []byte("."+awsRegion+".elb."), []byte(".elb."+awsRegion+"."))))
		return err
	}
	front := httptest.NewServer(proxy)
	t.Cleanup(front.Close)

	m := &moto{url: front.URL}
	m.vpc = m.call(t, ec2, "CreateVpc&CidrBlock=192.0.2.0/24", "vpcId")[0]
	m.subnet = m.call(t, ec2, "CreateSubnet&CidrBlock=192.0.2.0/24&VpcId="+m.vpc+"&AvailabilityZone="+awsZone, "subnetId")[0]
	m.group = m.call(t, ec2, "CreateSecurityGroup&GroupName=db&GroupDescription=db&VpcId="+m.vpc, "groupId")[0]
	gateway := m.call(t, ec2, "CreateInternetGateway", "internetGatewayId")[0]
	routes := m.call(t, ec2, "DescribeRouteTables&Filter.1.Name=vpc-id&Filter.1.Value.1="+m.vpc, "routeTableId")[0]
	m.call(t, ec2, "CreateRoute&DestinationCidrBlock=0.0.0.0/0&RouteTableId="+routes+"&GatewayId="+gateway, "")
	m.tag(t, m.subnet)
	m.tag(t, m.group)
	return m
}

// call makes a query request, and returns the sorted texts of the answer's elements of one name.
func (m *moto) call(t *testing.T, api awsAPI, action, element string) []string {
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

	var texts []string
	for decoder := xml.NewDecoder(bytes.NewReader(body)); ; {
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
	id := m.call(t, ec2, "RunInstances&ImageId=ami-1&MinCount=1&MaxCount=1&InstanceType=m5.large&SubnetId="+m.subnet+"&SecurityGroupId.1="+m.group, "instanceId")[0]
	m.tag(t, id)
	return id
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

func (m *moto) serverOptions(t *testing.T) framework.ServerOptions {
	config := fmt.Sprintf("[Global]\nRegion = %s\nZone = %s\nVPC = %s\nSubnetID = %s\nKubernetesClusterID = %s\n", awsRegion, awsZone, m.vpc, m.subnet, awsCluster)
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
