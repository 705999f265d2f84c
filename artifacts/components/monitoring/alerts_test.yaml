# For "promtool test rules", beside a rules.yaml that holds the spec of alerts.yaml.
rule_files: [rules.yaml]
tests:
- name: all is well
  interval: 1m
  input_series:
  - {series: 'peer_apiserver_leader{pod="a"}', values: 1x30 0 0x60}
  - {series: 'peer_apiserver_leader{pod="b"}', values: 0x30 0 1x60}
  - {series: 'peer_apiserver_bindings{state="failing"}', values: 0x20 1x5 0x60}
  - {series: 'peer_apiserver_bindings{state="degraded"}', values: 0x90}
  - {series: 'peer_apiserver_bindings{state="programmed"}', values: 9x90}
  - {series: 'peer_apiserver_peers{state="Ready"}', values: 9x90}
  - {series: 'peer_apiserver_peers{state="Released"}', values: 9x90}
  - {series: 'peer_apiserver_peers{state="LeaseExpired"}', values: 1x90}
  - {series: 'peer_apiserver_lease_renewals_total{result="renewed"}', values: 0+600x90}
  - {series: 'peer_apiserver_lease_renewals_total{result="error"}', values: 0+1x90}
  - {series: 'peer_apiserver_propagation_duration_seconds_bucket{provider="aws",le="1"}', values: 0+10x90}
  - {series: 'peer_apiserver_propagation_duration_seconds_bucket{provider="aws",le="+Inf"}', values: 0+10x90}
  - {series: 'peer_apiserver_orphaned_balancers{provider="edge"}', values: 0x90}
  # A switchover, and a binding that is deleted while it has no backend. Failing replicas are normal.
  - {series: 'peer_apiserver_binding_backends{namespace="prod",name="db",state="ready"}', values: 1x20 0 0 1x68}
  - {series: 'peer_apiserver_binding_backends{namespace="prod",name="db",state="failing"}', values: 2x90}
  - {series: 'peer_apiserver_binding_backends{namespace="prod",name="db",state="draining"}', values: 0x90}
  - {series: 'peer_apiserver_binding_backends{namespace="prod",name="gone",state="ready"}', values: 1x20 0 stale}
  # A host restarts.
  - {series: 'peer_apiserver_balancer_host_up{provider="edge",host="https://lb1:7443"}', values: 1x20 0 0 1x68}
  # Time starts at 0, so these are 15 days away. The host's certificate is renewed just after it passes 14.
  - {series: 'peer_apiserver_certificate_expiry_timestamp_seconds{instance="a",certificate="serving"}', values: 1296000x90}
  - {series: 'peer_apiserver_balancer_host_certificate_expiry_timestamp_seconds{provider="edge",host="https://lb1:7443"}', values: 1209600x5 31536000x84}
  promql_expr_test:
  - expr: max_over_time(ALERTS{alertstate="firing"}[90m])
    eval_time: 90m
    exp_samples: []
- name: nothing is scraped
  alert_rule_test:
  - alertname: PeerAPIServerNoLeader
    eval_time: 3m
    exp_alerts:
    - exp_labels: {severity: critical}
      exp_annotations: {summary: "No replica runs the control loops, so balancers do not follow their peers."}
- name: all is wrong
  interval: 1m
  input_series:
  - {series: 'peer_apiserver_leader{pod="a"}', values: 0x90}
  - {series: 'peer_apiserver_bindings{state="stalled"}', values: 2x90}
  - {series: 'peer_apiserver_bindings{state="degraded"}', values: 3x90}
  - {series: 'peer_apiserver_peers{state="Ready"}', values: 1x90}
  - {series: 'peer_apiserver_peers{state="Unreachable"}', values: 1x90}
  - {series: 'peer_apiserver_lease_renewals_total{result="renewed"}', values: 0+600x90}
  - {series: 'peer_apiserver_lease_renewals_total{result="error"}', values: 0+60x90}
  - {series: 'peer_apiserver_propagation_duration_seconds_bucket{provider="aws",le="30"}', values: 0+1x90}
  - {series: 'peer_apiserver_propagation_duration_seconds_bucket{provider="aws",le="60"}', values: 0+10x90}
  - {series: 'peer_apiserver_propagation_duration_seconds_bucket{provider="aws",le="+Inf"}', values: 0+10x90}
  - {series: 'peer_apiserver_orphaned_balancers{provider="edge"}', values: 4x90}
  alert_rule_test:
  - alertname: PeerAPIServerNoLeader
    eval_time: 3m
    exp_alerts:
    - exp_labels: {severity: critical}
      exp_annotations: {summary: "No replica runs the control loops, so balancers do not follow their peers."}
  - alertname: PeerAPIServerBindingsNotProgrammed
    eval_time: 11m
    exp_alerts:
    - exp_labels: {severity: warning, state: stalled}
      exp_annotations: {summary: 2 bindings are stalled; their conditions say why.}
  - alertname: PeerAPIServerBindingsDegraded
    eval_time: 6m
    exp_alerts:
    - exp_labels: {severity: warning}
      exp_annotations: {summary: 3 bindings are degraded; their conditions say why.}
  - alertname: PeerAPIServerPeersLost
    eval_time: 6m
    exp_alerts:
    - exp_labels: {severity: warning}
      exp_annotations: {summary: 50% of all peers are lost.}
  - alertname: PeerAPIServerRenewalsFailing
    eval_time: 7m
    exp_alerts:
    - exp_labels: {severity: critical}
      exp_annotations: {summary: etcd is failing to renew leases.}
  - alertname: PeerAPIServerSlowPropagation
    eval_time: 12m
    exp_alerts:
    - exp_labels: {severity: warning, provider: aws}
      exp_annotations: {summary: Changes take over 30 seconds to reach the balancers of aws.}
  - alertname: PeerAPIServerOrphanedBalancers
    eval_time: 61m
    exp_alerts:
    - exp_labels: {severity: info, provider: edge}
      exp_annotations: {summary: edge has 4 balancers with no binding; the leader's log names them.}
- name: one binding and one host are in trouble, across a change of leader
  interval: 1m
  input_series:
  - {series: 'peer_apiserver_binding_backends{instance="a",namespace="prod",name="db",state="ready"}', values: 0 0 stale}
  - {series: 'peer_apiserver_binding_backends{instance="b",namespace="prod",name="db",state="ready"}', values: _ _ 0 0}
  - {series: 'peer_apiserver_binding_backends{instance="b",namespace="prod",name="db",state="failing"}', values: _ _ 3 3}
  - {series: 'peer_apiserver_binding_backends{instance="b",namespace="test",name="db",state="ready"}', values: _ _ 1 1}
  - {series: 'peer_apiserver_balancer_host_up{instance="a",provider="edge",host="https://lb1:7443"}', values: 0 0 stale}
  - {series: 'peer_apiserver_balancer_host_up{instance="b",provider="edge",host="https://lb1:7443"}', values: _ _ 0 0}
  - {series: 'peer_apiserver_balancer_host_up{instance="b",provider="edge",host="https://lb2:7443"}', values: _ _ 1 1}
  alert_rule_test:
  - alertname: PeerAPIServerNoReadyBackend
    eval_time: 2m
    exp_alerts:
    - exp_labels: {severity: critical, namespace: prod, name: db}
      exp_annotations: {summary: Binding prod/db has no backend that gets connections; its Ready condition says why.}
  - alertname: PeerAPIServerBalancerHostAway
    eval_time: 2m
    exp_alerts:
    - exp_labels: {severity: warning, provider: edge, host: "https://lb1:7443"}
      exp_annotations: {summary: "The leader cannot reach https://lb1:7443 of edge, so that host's balancers do not follow their peers."}
- name: certificates have 13 days left, or have expired
  interval: 1m
  input_series:
  - {series: 'peer_apiserver_certificate_expiry_timestamp_seconds{instance="a",certificate="serving"}', values: 1123200x20}
  - {series: 'peer_apiserver_certificate_expiry_timestamp_seconds{instance="a",certificate="peer-ca"}', values: 0x20}
  - {series: 'peer_apiserver_certificate_expiry_timestamp_seconds{instance="b",certificate="serving"}', values: 7776000x20}
  - {series: 'peer_apiserver_balancer_host_certificate_expiry_timestamp_seconds{provider="edge",host="https://lb1:7443"}', values: 1123200x20}
  - {series: 'peer_apiserver_balancer_host_certificate_expiry_timestamp_seconds{provider="edge",host="https://lb2:7443"}', values: 31536000x20}
  alert_rule_test:
  - alertname: PeerAPIServerCertificateExpiring
    eval_time: 11m
    exp_alerts:
    - exp_labels: {severity: warning, instance: a, certificate: serving}
      exp_annotations: {summary: The serving certificate of a has less than 14 days left.}
    - exp_labels: {severity: warning, instance: a, certificate: peer-ca}
      exp_annotations: {summary: The peer-ca certificate of a has less than 14 days left.}
  - alertname: PeerAPIServerBalancerHostCertificateExpiring
    eval_time: 11m
    exp_alerts:
    - exp_labels: {severity: warning, provider: edge, host: "https://lb1:7443"}
      exp_annotations: {summary: "The certificate of https://lb1:7443 has less than 14 days left; issue another."}
- name: one replica stays overloaded, and another gets over a storm
  interval: 1m
  input_series:
  - {series: 'peer_apiserver_overloaded_seconds_total{instance="a"}', values: 0+30x10}
  - {series: 'peer_apiserver_overloaded_seconds_total{instance="b"}', values: 0x5 60 120x4}
  alert_rule_test:
  - alertname: PeerAPIServerOverloaded
    eval_time: 7m
    exp_alerts:
    - exp_labels: {severity: warning, instance: a}
      exp_annotations: {summary: "a keeps peers waiting for lack of capacity, so dead peers are taken out late."}
- name: one provider's pool is in trouble, and another has one failover and one address
  interval: 1m
  input_series:
  - {series: 'peer_apiserver_unheld_addresses{provider="edge"}', values: 2x20}
  - {series: 'peer_apiserver_unheld_addresses{provider="api"}', values: 0x20}
  - {series: 'peer_apiserver_address_moves_total{provider="edge"}', values: 0+1x20}
  - {series: 'peer_apiserver_address_moves_total{provider="api"}', values: 0x10 250x9}
  - {series: 'peer_apiserver_pool_size{provider="edge",family="IPv4"}', values: 20x20}
  - {series: 'peer_apiserver_pool_free{provider="edge",family="IPv4"}', values: 1x20}
  - {series: 'peer_apiserver_pool_size{provider="edge",family="IPv6"}', values: 256x20}
  - {series: 'peer_apiserver_pool_free{provider="edge",family="IPv6"}', values: 237x20}
  - {series: 'peer_apiserver_pool_size{provider="api",family="IPv4"}', values: 1x20}
  - {series: 'peer_apiserver_pool_free{provider="api",family="IPv4"}', values: 0x20}
  alert_rule_test:
  - alertname: PeerAPIServerAddressNotHeld
    eval_time: 2m
    exp_alerts:
    - exp_labels: {severity: critical, provider: edge}
      exp_annotations: {summary: No host of edge holds 2 of its addresses; its Degraded condition says why.}
  - alertname: PeerAPIServerAddressesKeepMoving
    eval_time: 16m
    exp_alerts:
    - exp_labels: {severity: warning, provider: edge}
      exp_annotations: {summary: "Addresses of edge keep moving between hosts, and each move ends their connections."}
  - alertname: PeerAPIServerPoolNearlyExhausted
    eval_time: 16m
    exp_alerts:
    - exp_labels: {severity: warning, provider: edge, family: IPv4}
      exp_annotations: {summary: Only 5% of the IPv4 addresses of edge are free.}
- name: two replicas see that a third has another CA
  interval: 1m
  input_series:
  - {series: 'peer_apiserver_replica_differs{instance="a",replica="c",setting="peer-ca"}', values: 1x11}
  - {series: 'peer_apiserver_replica_differs{instance="b",replica="c",setting="peer-ca"}', values: 1x11}
  alert_rule_test:
  - alertname: PeerAPIServerReplicasDiffer
    eval_time: 11m
    exp_alerts:
    - exp_labels: {severity: warning, replica: c, setting: peer-ca}
      exp_annotations: {summary: "The replica c differs from the others in peer-ca, so clients work or fail by which one they reach."}
- name: one of three replicas is down
  interval: 1m
  input_series:
  - {series: 'peer_apiserver_etcd_voters{instance="a"}', values: 3x11}
  - {series: 'peer_apiserver_etcd_healthy_voters{instance="a"}', values: 2x11}
  alert_rule_test:
  - alertname: PeerAPIServerNoSpareReplica
    eval_time: 11m
    exp_alerts:
    - exp_labels: {severity: warning}
      exp_annotations: {summary: The embedded etcd cannot bear the loss of a replica; "kubectl peering status" says why.}
- name: there are only two replicas
  interval: 1m
  input_series:
  - {series: 'peer_apiserver_etcd_voters{instance="a"}', values: 2x11}
  - {series: 'peer_apiserver_etcd_healthy_voters{instance="a"}', values: 2x11}
  alert_rule_test:
  - alertname: PeerAPIServerNoSpareReplica
    eval_time: 11m
    exp_alerts:
    - exp_labels: {severity: warning}
      exp_annotations: {summary: The embedded etcd cannot bear the loss of a replica; "kubectl peering status" says why.}
- name: three replicas are healthy
  interval: 1m
  input_series:
  - {series: 'peer_apiserver_etcd_voters{instance="a"}', values: 3x11}
  - {series: 'peer_apiserver_etcd_healthy_voters{instance="a"}', values: 3x11}
  alert_rule_test:
  - alertname: PeerAPIServerNoSpareReplica
    eval_time: 11m
    exp_alerts: []
- name: a server is alone by choice
  interval: 1m
  input_series:
  - {series: 'peer_apiserver_etcd_voters{instance="a"}', values: 1x11}
  - {series: 'peer_apiserver_etcd_healthy_voters{instance="a"}', values: 1x11}
  alert_rule_test:
  - alertname: PeerAPIServerNoSpareReplica
    eval_time: 11m
    exp_alerts: []
