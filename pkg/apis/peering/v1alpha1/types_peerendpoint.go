package v1alpha1

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// +genclient
// +genclient:method=GetLease,verb=get,subresource=lease,result=PeerLease
// +genclient:method=CreateLease,verb=create,subresource=lease,input=PeerLease,result=PeerLease
// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// PeerEndpoint is one server of a replicated service: where it listens, and how
// to tell that it is alive. LBBindings select peers by label and send new
// connections to those that are Ready. A peer is Ready unless it is being drained,
// or its lease, probe or cloud instance shows a fault. A peer that has none of
// those three is not monitored, and counts as alive.
type PeerEndpoint struct {
	metav1.TypeMeta `json:",inline"`
	// metadata is the standard object metadata. Bindings select on its labels.
	// +optional
	metav1.ObjectMeta `json:"metadata,omitempty" protobuf:"bytes,1,opt,name=metadata"`

	// spec says where the peer listens and how its liveness is judged.
	// +required
	Spec PeerEndpointSpec `json:"spec" protobuf:"bytes,2,opt,name=spec"`

	// status is what the server knows of the peer's liveness.
	// +optional
	Status PeerEndpointStatus `json:"status,omitempty" protobuf:"bytes,3,opt,name=status"`
}

// PeerEndpointSpec says where a peer listens and how its liveness is judged.
type PeerEndpointSpec struct {
	// addresses are the IPs that balancers send traffic to: one, or one of each
	// family with the preferred one first. Unspecified, multicast and link-local
	// addresses are refused, and loopback unless the server allows it.
	// +listType=atomic
	// +required
	Addresses []string `json:"addresses" protobuf:"bytes,1,rep,name=addresses"`

	// ports are the ports that bindings and probes may refer to by name. At most 32.
	// +listType=atomic
	// +optional
	Ports []PeerPort `json:"ports,omitempty" protobuf:"bytes,2,rep,name=ports"`

	// hostname gives the peer its own DNS record where a provider publishes
	// names. It is a DNS label of at most 63 characters.
	// +optional
	Hostname string `json:"hostname,omitempty" protobuf:"bytes,3,opt,name=hostname"`

	// zone is the failure domain that the peer runs in, passed on to providers.
	// It has the form of a label value: at most 63 characters.
	// +optional
	Zone string `json:"zone,omitempty" protobuf:"bytes,4,opt,name=zone"`

	// nodeName is the Node of the host cluster that the peer runs on. A peer
	// without a providerID takes this Node's. At most 253 characters.
	// +optional
	NodeName string `json:"nodeName,omitempty" protobuf:"bytes,5,opt,name=nodeName"`

	// providerID names the peer's machine to a cloud, such as
	// aws:///us-east-1a/i-0123. Clouds that target instances need it, and the peer
	// stops being Ready when that instance is stopped or terminated. At most 512
	// printable ASCII characters.
	// +optional
	ProviderID string `json:"providerID,omitempty" protobuf:"bytes,6,opt,name=providerID"`

	// version is the version of the software that the peer runs, shown so that an
	// upgrade can be followed. At most 128 printable ASCII characters.
	// +optional
	Version string `json:"version,omitempty" protobuf:"bytes,7,opt,name=version"`

	// apis lists what the peer serves if it is an API server, so that its fellow
	// replicas can route to it what they do not serve. At most 256 entries.
	// +listType=atomic
	// +optional
	APIs []PeerAPI `json:"apis,omitempty" protobuf:"bytes,8,rep,name=apis"`

	// weight is the peer's share of new connections relative to other peers, from
	// 0 to 256. A peer of weight 0 gets none. Defaults to 1.
	// +default=1
	// +optional
	Weight *int32 `json:"weight,omitempty" protobuf:"varint,9,opt,name=weight"`

	// drain takes the peer out of every balancer while its open connections
	// finish; the Drained condition tells when they have. It belongs to the
	// operator: no heartbeat changes it, and a drained peer is never deleted
	// automatically.
	// +optional
	Drain bool `json:"drain,omitempty" protobuf:"varint,10,opt,name=drain"`

	// lease makes the peer Ready only while it sends heartbeats to the lease
	// subresource.
	// +optional
	Lease *LeasePolicy `json:"lease,omitempty" protobuf:"bytes,11,opt,name=lease"`

	// probe makes the server check the peer's first address. The peer gets no
	// traffic before the first success.
	// +optional
	Probe *Probe `json:"probe,omitempty" protobuf:"bytes,12,opt,name=probe"`
}

// Protocol is a transport protocol.
// +enum
type Protocol string

// The transport protocols that a port can have.
const (
	// ProtocolTCP is carried by every provider.
	ProtocolTCP Protocol = "TCP"
	// ProtocolUDP is carried by proxy and haproxy, and by some clouds.
	ProtocolUDP Protocol = "UDP"
	// ProtocolSCTP is carried only by providers that say so.
	ProtocolSCTP Protocol = "SCTP"
)

// PeerPort is a port that a peer listens on.
type PeerPort struct {
	// name is what a binding's targetPort or a probe calls this port: at most 15
	// lower-case letters, digits and hyphens. A lone port needs none.
	// +optional
	Name string `json:"name,omitempty" protobuf:"bytes,1,opt,name=name"`

	// port is the port number, from 1 to 65535.
	// +required
	Port int32 `json:"port" protobuf:"varint,2,opt,name=port"`

	// protocol must match that of the binding's port. Unset means TCP.
	// +optional
	Protocol Protocol `json:"protocol,omitempty" protobuf:"bytes,3,opt,name=protocol,casttype=Protocol"`
}

// PeerAPI is one version of an API group that a peer serves.
type PeerAPI struct {
	// group is the API group, empty for the core group. At most 253 characters.
	// +optional
	Group string `json:"group,omitempty" protobuf:"bytes,1,opt,name=group"`

	// version is the API version, such as v1. At most 63 characters.
	// +required
	Version string `json:"version" protobuf:"bytes,2,opt,name=version"`

	// resources are the plural names served at this version, without
	// subresources. At most 256, each of at most 63 characters.
	// +listType=atomic
	// +optional
	Resources []string `json:"resources,omitempty" protobuf:"bytes,3,rep,name=resources"`
}

// LeasePolicy says how often a peer must send heartbeats, and what becomes of its
// object when they end.
type LeasePolicy struct {
	// durationSeconds is how long one heartbeat keeps the peer alive, from 2 to
	// 3600. Clients renew at a third of it, and a change takes effect with the
	// next heartbeat. Defaults to 15.
	// +default=15
	// +optional
	DurationSeconds int32 `json:"durationSeconds,omitempty" protobuf:"varint,1,opt,name=durationSeconds"`

	// deleteAfterExpirySeconds deletes the object this long after its lease has
	// expired, from 0 to 31536000 (a year). Unset keeps the object.
	// +optional
	DeleteAfterExpirySeconds *int32 `json:"deleteAfterExpirySeconds,omitempty" protobuf:"varint,2,opt,name=deleteAfterExpirySeconds"`

	// deleteAfterReleaseSeconds deletes the object this long after its lease was
	// released, from 0 to 31536000 (a year). Unset keeps the object.
	// +optional
	DeleteAfterReleaseSeconds *int32 `json:"deleteAfterReleaseSeconds,omitempty" protobuf:"varint,3,opt,name=deleteAfterReleaseSeconds"`
}

// PeerEndpointStatus has the evidence on a peer's liveness, and the conditions
// that follow from it.
type PeerEndpointStatus struct {
	// observedGeneration is the generation of the spec that the conditions reflect.
	// +optional
	ObservedGeneration int64 `json:"observedGeneration,omitempty" protobuf:"varint,1,opt,name=observedGeneration"`

	// lease records who holds or last held the lease. Renewals do not change it;
	// the lease subresource shows the time left.
	// +optional
	Lease *LeaseRecord `json:"lease,omitempty" protobuf:"bytes,2,opt,name=lease"`

	// probe is the verdict of the server's own checks. It is unset before the first.
	// +optional
	Probe *ProbeStatus `json:"probe,omitempty" protobuf:"bytes,3,opt,name=probe"`

	// instance is what the cloud provider knows of the peer's machine.
	// +optional
	Instance *InstanceStatus `json:"instance,omitempty" protobuf:"bytes,4,opt,name=instance"`

	// conditions has Ready, which the server derives on every write, and Drained
	// while the peer is being drained. At most 16.
	// +listType=map
	// +listMapKey=type
	// +patchStrategy=merge
	// +patchMergeKey=type
	// +optional
	Conditions []metav1.Condition `json:"conditions,omitempty" patchStrategy:"merge" patchMergeKey:"type" protobuf:"bytes,5,rep,name=conditions"`

	// flapping is set while the peer is let back in slowly, because it has stopped
	// being Ready several times in a short while. It is unset whenever a binding that
	// selects the peer has no steady backend.
	// +optional
	Flapping *FlappingStatus `json:"flapping,omitempty" protobuf:"bytes,6,opt,name=flapping"`
}

// FlappingStatus says how long a peer that flaps must be steadily ready before it
// is let back in. Until then its lease record stays NotReady, whatever it reports.
type FlappingStatus struct {
	// delaySeconds is how long the peer must be ready without a break, from 1 to 30.
	// +required
	DelaySeconds int32 `json:"delaySeconds" protobuf:"varint,1,opt,name=delaySeconds"`

	// endTime is when the delay stops applying, unless the server sets it again.
	// +required
	EndTime metav1.Time `json:"endTime" protobuf:"bytes,2,opt,name=endTime"`
}

// LeaseRecord is the last change to a peer's lease.
type LeaseRecord struct {
	// holder is the process that holds the lease, or held it last. At most 128
	// printable ASCII characters.
	// +required
	Holder string `json:"holder" protobuf:"bytes,1,opt,name=holder"`

	// state is what the holder last reported.
	// +required
	State LeaseState `json:"state" protobuf:"bytes,2,opt,name=state,casttype=LeaseState"`

	// sequence is that of the heartbeat which made this change.
	// +optional
	Sequence int64 `json:"sequence,omitempty" protobuf:"varint,3,opt,name=sequence"`

	// acquireTime is when the holder took the lease, or regained it after an expiry.
	// +optional
	AcquireTime *metav1.MicroTime `json:"acquireTime,omitempty" protobuf:"bytes,4,opt,name=acquireTime"`

	// endTime is when the lease was released or found expired. It is unset while
	// the lease is held.
	// +optional
	EndTime *metav1.MicroTime `json:"endTime,omitempty" protobuf:"bytes,5,opt,name=endTime"`

	// message is the holder's reason for the state, of at most 1024 bytes.
	// +optional
	Message string `json:"message,omitempty" protobuf:"bytes,6,opt,name=message"`
}

// InstanceStatus describes a peer's machine as its cloud sees it.
type InstanceStatus struct {
	// zone is the cloud's zone for the machine. At most 253 characters.
	// +optional
	Zone string `json:"zone,omitempty" protobuf:"bytes,1,opt,name=zone"`

	// region is the cloud's region for the machine. At most 253 characters.
	// +optional
	Region string `json:"region,omitempty" protobuf:"bytes,2,opt,name=region"`

	// type is the kind of machine, such as m5.large. At most 253 characters.
	// +optional
	Type string `json:"type,omitempty" protobuf:"bytes,3,opt,name=type"`

	// gone is true while the cloud says that the machine is stopped or terminated.
	// A failure to ask the cloud never sets it.
	// +optional
	Gone bool `json:"gone,omitempty" protobuf:"varint,4,opt,name=gone"`
}

// +k8s:deepcopy-gen:interfaces=k8s.io/apimachinery/pkg/runtime.Object

// PeerEndpointList is a list of PeerEndpoints.
type PeerEndpointList struct {
	metav1.TypeMeta `json:",inline"`
	// metadata is the standard list metadata.
	// +optional
	metav1.ListMeta `json:"metadata,omitempty" protobuf:"bytes,1,opt,name=metadata"`

	// items are the peers.
	Items []PeerEndpoint `json:"items" protobuf:"bytes,2,rep,name=items"`
}
