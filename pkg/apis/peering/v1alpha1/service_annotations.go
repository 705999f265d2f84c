package v1alpha1

// The annotations of a Service of type LoadBalancer. A bad value leaves the balancer as it is, and
// any other key with this prefix is ignored. Either way the Service gets a Warning Event.
const (
	// AnnotationProvider names the provider of a Service that the server handles, in place of that of
	// its class or the default. It counts when the Service gets its binding, and moves no balancer later.
	AnnotationProvider = GroupName + "/provider"

	// AnnotationAddresses has the IPs to listen on, separated by a comma: at most one of each of
	// the Service's families. Services of one namespace share an address by naming it.
	AnnotationAddresses = GroupName + "/addresses"

	// AnnotationProxyProtocol set to "true" starts each connection to a Node with a PROXY protocol
	// version 2 header, which gives the client's address.
	AnnotationProxyProtocol = GroupName + "/proxy-protocol"

	// AnnotationHealthCheck is the check of the Nodes, as a Probe in YAML or JSON, or HealthCheckNone. Without
	// it, a provider with a pool checks kube-proxy's port 10256. It is ignored with externalTrafficPolicy: Local.
	AnnotationHealthCheck = GroupName + "/health-check"
)

// HealthCheckNone is the value of AnnotationHealthCheck that turns the check off.
const HealthCheckNone = "none"
