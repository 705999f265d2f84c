//go:build !providerless

package main

import _ "k8s.io/cloud-provider-aws/pkg/providers/v1" // Registers the cloud named aws.
