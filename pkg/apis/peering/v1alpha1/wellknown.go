package v1alpha1

// LabelRole marks the PeerEndpoints that the server itself registers, and those of balancer hosts. Only
// the server, or that host, may set it, or write the lease and status of an object that has it.
const LabelRole = GroupName + "/role"

// The values of LabelRole.
const (
	// RolePeerAPIServer is a replica of this server.
	RolePeerAPIServer = "peer-apiserver"
	// RoleKubeAPIServer is a discovered kube-apiserver of the host cluster.
	RoleKubeAPIServer = "kube-apiserver"
	// RoleEtcd is a discovered etcd member.
	RoleEtcd = "etcd"
	// RoleBalancer is a balancer host that has joined. Its own certificate writes it and holds its lease.
	RoleBalancer = "balancer"
)

// LabelProvider names, on a balancer host's PeerEndpoint, the LBProvider that it serves.
const LabelProvider = GroupName + "/provider"

// LabelMirror marks a read-only LBProvider that shows a provider of the server's own
// configuration. Its value is the kind of that provider, such as proxy or remote.
const LabelMirror = GroupName + "/mirror"

// FinalizerLoadBalancer keeps an LBBinding until its balancer has been dealt with.
const FinalizerLoadBalancer = GroupName + "/load-balancer"

// The causes in the details of a 409 answer to a heartbeat.
const (
	// CauseLeaseHeld means that another holder has the lease, or this one has released it.
	CauseLeaseHeld = "LeaseHeld"
	// CauseStaleSequence means that a later heartbeat of this holder has been stored.
	CauseStaleSequence = "StaleSequence"
)
