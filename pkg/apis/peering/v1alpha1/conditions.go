package v1alpha1

// ConditionReady is on both kinds. A Ready peer gets new connections. A Ready
// binding is programmed and has a ready backend.
const ConditionReady = "Ready"

// ReasonReady is the reason of a Ready condition that is true.
const ReasonReady = "Ready"

// Why a peer is not Ready. The first that applies is given.
const (
	// ReasonReleased means that the holder gave its lease up.
	ReasonReleased = "Released"
	// ReasonDraining means that spec.drain is set or the holder reported Draining.
	// It is also the reason of a Drained condition that is still false.
	ReasonDraining = "Draining"
	// ReasonInstanceGone means that the cloud says the machine is stopped or terminated.
	ReasonInstanceGone = "InstanceGone"
	// ReasonLeaseExpired means that heartbeats stopped.
	ReasonLeaseExpired = "LeaseExpired"
	// ReasonPending means that the first heartbeat or probe result has yet to come.
	// On a binding it means that the provider has yet to finish.
	ReasonPending = "Pending"
	// ReasonFlapping takes the place of ReasonNotReady while status.flapping is set. The
	// peer may be ready again, and waiting for its delay to pass.
	ReasonFlapping = "Flapping"
	// ReasonNotReady means that the peer reported NotReady, or failed its probe.
	ReasonNotReady = "NotReady"
	// ReasonUnreachable means that the peer's probe timed out.
	ReasonUnreachable = "Unreachable"
)

// ConditionDrained is on a peer only while it is being drained. It turns true
// once every binding that selects the peer, or still has it as a backend, has applied
// the drain, and the peer's connections have ended or timed out.
const ConditionDrained = "Drained"

// ReasonDrained is the reason of a Drained condition that is true.
const ReasonDrained = "Drained"

// The conditions of a binding, besides Ready.
const (
	// ConditionAccepted is true if the provider exists and can honour the whole spec.
	ConditionAccepted = "Accepted"
	// ConditionProgrammed is true if the provider has applied this generation, even with no peers.
	ConditionProgrammed = "Programmed"
	// ConditionDegraded is present while the balancer works, but not as it should.
	ConditionDegraded = "Degraded"
	// ConditionStalled is present while the binding will not progress without help.
	ConditionStalled = "Stalled"
)

// The reasons in a binding's conditions, besides ReasonReady and ReasonPending.
const (
	// ReasonAccepted is the reason of an Accepted condition that is true.
	ReasonAccepted = "Accepted"
	// ReasonProgrammed is the reason of a Programmed condition that is true.
	ReasonProgrammed = "Programmed"
	// ReasonUnknownProvider means that spec.provider is not configured on the server.
	ReasonUnknownProvider = "UnknownProvider"
	// ReasonUnsupported means that the provider cannot honour a setting.
	ReasonUnsupported = "Unsupported"
	// ReasonNotAllowed means that the provider's configuration forbids a setting.
	ReasonNotAllowed = "NotAllowed"
	// ReasonConflict means that an address, port or name belongs to someone else.
	ReasonConflict = "Conflict"
	// ReasonProviderError means that a call to the provider failed and will be retried.
	ReasonProviderError = "ProviderError"
	// ReasonNoReadyBackends means that the balancer has nowhere to send connections.
	ReasonNoReadyBackends = "NoReadyBackends"
	// ReasonChecksFailing means that there are Ready peers, and that none passes the balancer's
	// health check. In LBBindingBackends it means that one backend fails it.
	ReasonChecksFailing = "ChecksFailing"
	// ReasonChecksPending means that the Ready peers are waiting for the first verdict of the
	// balancer's health check. In LBBindingBackends it means that one backend is.
	ReasonChecksPending = "ChecksPending"
	// ReasonChecksUnknown means that TrustHealthCheck keeps a lost peer, and that the balancer
	// does not report whether it passes. In LBBindingBackends it means that a backend did not
	// pass when a provider that is failing last reported.
	ReasonChecksUnknown = "ChecksUnknown"
	// ReasonAllNodesFailing means that no Node passes a Service's default health check, and that
	// all of them therefore get traffic. In LBBindingBackends it means that one such Node does.
	ReasonAllNodesFailing = "AllNodesFailing"
	// ReasonHostsDisagree means that a backend has passed on one balancer host and failed on
	// another for longer than a check takes.
	ReasonHostsDisagree = "HostsDisagree"
	// ReasonLivenessLost means that every peer with a lease or probe has expired or is
	// unreachable, and that the balancer keeps sending to those that were lost last.
	ReasonLivenessLost = "LivenessLost"
	// ReasonAdopted means that an adopted balancer keeps its backends until a peer is Ready.
	ReasonAdopted = "Adopted"
	// ReasonProviderDegraded means that a part of the provider, such as one balancer host, is failing.
	ReasonProviderDegraded = "ProviderDegraded"
	// ReasonDeleting means that the balancer is being removed.
	ReasonDeleting = "Deleting"
	// ReasonNoHosts means that no balancer host has joined the LBProvider. The LBProvider has this reason too.
	ReasonNoHosts = "NoHosts"
	// ReasonNoLongerAllowed means that the balancer goes on serving, although its provider's allow
	// list no longer admits it. On an LBProvider it means that there are such balancers.
	ReasonNoLongerAllowed = "NoLongerAllowed"
)

// The reasons of an LBProvider's Ready and Degraded conditions, besides ReasonReady, ReasonPending,
// ReasonNoHosts and ReasonNoLongerAllowed. A host that is not ready has ReasonUnreachable if the
// leader gets no answer from it, and otherwise the reason of its PeerEndpoint's Ready condition.
const (
	// ReasonNoReadyHosts means that the provider has hosts, and that none of them is ready.
	ReasonNoReadyHosts = "NoReadyHosts"
	// ReasonHostsFailing means that a host which is not drained is not ready, or that a balancer fails on it.
	ReasonHostsFailing = "HostsFailing"
	// ReasonShadowed means that the server's configuration has a provider of the same name, which is used instead.
	ReasonShadowed = "Shadowed"
	// ReasonNotConfigured means that the leader's configuration lacks the provider of a mirror. The mirror
	// stays while a binding names it, or another replica has that provider.
	ReasonNotConfigured = "NotConfigured"
)

// What is wrong with an LBProvider's pool. The bindings that it concerns have the same reason.
const (
	// ReasonPoolExhausted means that a binding waits for an address, and that the pool has none left.
	ReasonPoolExhausted = "PoolExhausted"
	// ReasonPoolsOverlap means that an older LBProvider has some of the same addresses. Only that one gives them out.
	ReasonPoolsOverlap = "PoolsOverlap"
	// ReasonAddressNotInPool means that an address was taken out of the pool while in use. Its balancer keeps it.
	ReasonAddressNotInPool = "AddressNotInPool"
	// ReasonAddressNotHeld means that no host holds an address, and that none says why. On a
	// binding it can also mean that the holder of a shared address does not run its balancer.
	ReasonAddressNotHeld = "AddressNotHeld"
	// ReasonSeveralHolders means that more than one host holds a Layer2 address.
	ReasonSeveralHolders = "SeveralHolders"
	// ReasonHostsUnheard means that ready hosts do not get each other's heartbeats.
	ReasonHostsUnheard = "HostsUnheard"
)

// Why a balancer host cannot hold an address of its LBProvider's pool.
const (
	// ReasonAddressInUse means that another machine answers for the address, or that another program has added it to the host.
	ReasonAddressInUse = "AddressInUse"
	// ReasonNotOnSubnet means that the host has no interface on the address's subnet.
	ReasonNotOnSubnet = "NotOnSubnet"
	// ReasonMissingCapability means that peer-balancer lacks CAP_NET_ADMIN or CAP_NET_RAW.
	ReasonMissingCapability = "MissingCapability"
	// ReasonLinkDown means that the host's interface on the address's subnet has no link.
	ReasonLinkDown = "LinkDown"
	// ReasonDataPlaneDown means that the host's HAProxy does not answer.
	ReasonDataPlaneDown = "DataPlaneDown"
	// ReasonCannotAnnounce is any other cause, such as a sysctl that Routed needs.
	ReasonCannotAnnounce = "CannotAnnounce"
)

// Why a backend is in a binding's status.skipped. Providers may give others.
const (
	// ReasonNoTargetPort means that the peer has no port to match a targetPort.
	ReasonNoTargetPort = "NoTargetPort"
	// ReasonNoProviderID means that the cloud targets instances, and the peer names none.
	ReasonNoProviderID = "NoProviderID"
	// ReasonPortMismatch means that the provider needs all backends on one port.
	ReasonPortMismatch = "PortMismatch"
	// ReasonUnusableAddress means that the provider cannot send to the backend's addresses.
	ReasonUnusableAddress = "UnusableAddress"
	// ReasonDuplicateAddress means that another backend has the same address and ports, and gets the traffic.
	ReasonDuplicateAddress = "DuplicateAddress"
)

// Why a backend in LBBindingBackends gets no new connections, besides ReasonChecksFailing,
// ReasonChecksPending, the reasons for skipping it and those of its peer's Ready condition.
const (
	// ReasonZeroWeight means that the peer's weight is 0.
	ReasonZeroWeight = "ZeroWeight"
	// ReasonStandby means that backupSelector matches the backend, and that it is ready to take over from the others.
	ReasonStandby = "Standby"
	// ReasonNotSelected means that the peer is gone or no longer selected, and still has open connections.
	ReasonNotSelected = "NotSelected"
)
