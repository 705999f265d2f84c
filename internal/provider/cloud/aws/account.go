//go:build !providerless

package aws

import (
	"context"
	"fmt"
	"io"
	"regexp"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	sdkconfig "github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/credentials/stscreds"
	"github.com/aws/aws-sdk-go-v2/feature/ec2/imds"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	elb "github.com/aws/aws-sdk-go-v2/service/elasticloadbalancing"
	elbv2 "github.com/aws/aws-sdk-go-v2/service/elasticloadbalancingv2"
	"gopkg.in/gcfg.v1"
	"k8s.io/cloud-provider-aws/pkg/providers/v1/config"
	"k8s.io/cloud-provider-aws/pkg/services"
)

const requestTimeout = 30 * time.Second

// regionInZone matches the us-west-2 of us-west-2a and of us-west-2-lax-1a.
var regionInZone = regexp.MustCompile(`^\D+\d+`)

// account has the guard's AWS clients. Upstream does not export its own, so these take their
// region, role and endpoints from the same configuration file.
type account struct {
	config config.CloudConfig
	ec2    *ec2.Client
	elb    *elb.Client
	elbv2  *elbv2.Client
}

func openAccount(ctx context.Context, file io.Reader) (*account, error) {
	a := &account{}
	if file != nil {
		if err := gcfg.FatalOnly(gcfg.ReadInto(&a.config, file)); err != nil {
			return nil, fmt.Errorf("parse its configuration: %w", err)
		}
	}
	// This also trims the overrides' names, which are matched exactly.
	if err := a.config.ValidateOverrides(); err != nil {
		return nil, err
	}
	sdk, err := sdkconfig.LoadDefaultConfig(ctx, sdkconfig.WithHTTPClient(awshttp.NewBuildableClient().WithTimeout(requestTimeout)))
	if err != nil {
		return nil, fmt.Errorf("load the AWS SDK's configuration: %w", err)
	}

	// As in upstream, the region comes from Zone, or else from Region, or else from the
	// instance metadata service.
	global := &a.config.Global
	region := regionInZone.FindString(global.Zone)
	if region == "" {
		if region, err = a.config.GetRegion(ctx, imds.NewFromConfig(sdk, a.config.GetIMDSEndpointOpts()...)); err != nil {
			return nil, fmt.Errorf("find the region: %w", err)
		}
	}
	// The default credentials may come from STS, and need the region while they load.
	if sdk, err = sdkconfig.LoadDefaultConfig(ctx, sdkconfig.WithHTTPClient(sdk.HTTPClient), sdkconfig.WithRegion(region)); err != nil {
		return nil, fmt.Errorf("load the AWS SDK's configuration: %w", err)
	}
	if global.RoleARN != "" {
		sts, err := services.NewStsClient(ctx, region, global.RoleARN, global.SourceARN)
		if err != nil {
			return nil, fmt.Errorf("make a client to assume the role %s: %w", global.RoleARN, err)
		}
		sdk.Credentials = aws.NewCredentialsCache(stscreds.NewAssumeRoleProvider(sts, global.RoleARN))
	}

	a.ec2 = ec2.NewFromConfig(sdk, append(a.config.GetEC2EndpointOpts(region), ec2.WithEndpointResolverV2(a.config.GetCustomEC2Resolver()))...)
	a.elb = elb.NewFromConfig(sdk, append(a.config.GetELBEndpointOpts(region), elb.WithEndpointResolverV2(a.config.GetCustomELBResolver()))...)
	a.elbv2 = elbv2.NewFromConfig(sdk, append(a.config.GetELBV2EndpointOpts(region), elbv2.WithEndpointResolverV2(a.config.GetCustomELBV2Resolver()))...)
	return a, nil
}
