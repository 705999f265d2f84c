apiVersion: peering.peer-apiserver.io/v1alpha1
kind: LBBinding
metadata:
  annotations:
    annotationsKey: annotationsValue
  creationTimestamp: "2008-01-01T01:01:01Z"
  deletionGracePeriodSeconds: 10
  deletionTimestamp: "2009-01-01T01:01:01Z"
  finalizers:
  - finalizersValue
  generateName: generateNameValue
  generation: 7
  labels:
    labelsKey: labelsValue
  managedFields:
  - apiVersion: apiVersionValue
    fieldsType: fieldsTypeValue
    fieldsV1: {}
    manager: managerValue
    operation: operationValue
    subresource: subresourceValue
    time: "2004-01-01T01:01:01Z"
  name: nameValue
  namespace: namespaceValue
  ownerReferences:
  - apiVersion: apiVersionValue
    blockOwnerDeletion: true
    controller: true
    kind: kindValue
    name: nameValue
    uid: uidValue
  resourceVersion: resourceVersionValue
  selfLink: selfLinkValue
  uid: uidValue
spec:
  addresses:
  - addressesValue
  algorithm: algorithmValue
  backupSelector:
    matchExpressions:
    - key: keyValue
      operator: operatorValue
      values:
      - valuesValue
    matchLabels:
      matchLabelsKey: matchLabelsValue
  deletionPolicy: deletionPolicyValue
  drainTimeoutSeconds: 12
  healthCheck:
    failureThreshold: 6
    grpc:
      port: portValue
      service: serviceValue
    httpGet:
      caBundle: BQ==
      httpHeaders:
      - name: nameValue
        value: valueValue
      path: pathValue
      port: portValue
      scheme: schemeValue
      serverName: serverNameValue
    periodSeconds: 4
    successThreshold: 7
    tcpSocket:
      expect: expectValue
      port: portValue
      send: sendValue
      sendHex: sendHexValue
    timeoutSeconds: 5
  idleTimeoutSeconds: 11
  maxConnectionsPerBackend: 18
  nodeSelector:
    matchExpressions:
    - key: keyValue
      operator: operatorValue
      values:
      - valuesValue
    matchLabels:
      matchLabelsKey: matchLabelsValue
  onLivenessLoss: onLivenessLossValue
  parameters:
    parametersKey: parametersValue
  peerSelector:
    matchExpressions:
    - key: keyValue
      operator: operatorValue
      values:
      - valuesValue
    matchLabels:
      matchLabelsKey: matchLabelsValue
  ports:
  - name: nameValue
    port: 2
    protocol: protocolValue
    targetPort: targetPortValue
  provider: providerValue
  proxyProtocol: true
  service:
    defaultHealthCheck: true
    externalTrafficPolicy: externalTrafficPolicyValue
    healthCheckNodePort: 4
    ipFamilies:
    - ipFamiliesValue
    name: nameValue
    sessionAffinityTimeoutSeconds: 6
    specHash: specHashValue
    uid: uidValue
  sessionAffinity: sessionAffinityValue
  sourceRanges:
  - sourceRangesValue
status:
  addresses:
  - addressesValue
  appliedSpec:
    addresses:
    - addressesValue
    algorithm: algorithmValue
    backupSelector:
      matchExpressions:
      - key: keyValue
        operator: operatorValue
        values:
        - valuesValue
      matchLabels:
        matchLabelsKey: matchLabelsValue
    deletionPolicy: deletionPolicyValue
    drainTimeoutSeconds: 12
    healthCheck:
      failureThreshold: 6
      grpc:
        port: portValue
        service: serviceValue
      httpGet:
        caBundle: BQ==
        httpHeaders:
        - name: nameValue
          value: valueValue
        path: pathValue
        port: portValue
        scheme: schemeValue
        serverName: serverNameValue
      periodSeconds: 4
      successThreshold: 7
      tcpSocket:
        expect: expectValue
        port: portValue
        send: sendValue
        sendHex: sendHexValue
      timeoutSeconds: 5
    idleTimeoutSeconds: 11
    maxConnectionsPerBackend: 18
    nodeSelector:
      matchExpressions:
      - key: keyValue
        operator: operatorValue
        values:
        - valuesValue
      matchLabels:
        matchLabelsKey: matchLabelsValue
    onLivenessLoss: onLivenessLossValue
    parameters:
      parametersKey: parametersValue
    peerSelector:
      matchExpressions:
      - key: keyValue
        operator: operatorValue
        values:
        - valuesValue
      matchLabels:
        matchLabelsKey: matchLabelsValue
    ports:
    - name: nameValue
      port: 2
      protocol: protocolValue
      targetPort: targetPortValue
    provider: providerValue
    proxyProtocol: true
    service:
      defaultHealthCheck: true
      externalTrafficPolicy: externalTrafficPolicyValue
      healthCheckNodePort: 4
      ipFamilies:
      - ipFamiliesValue
      name: nameValue
      sessionAffinityTimeoutSeconds: 6
      specHash: specHashValue
      uid: uidValue
    sessionAffinity: sessionAffinityValue
    sourceRanges:
    - sourceRangesValue
  backends:
    draining: 3
    failing: 4
    ready: 2
    total: 1
  conditions:
  - lastTransitionTime: "2004-01-01T01:01:01Z"
    message: messageValue
    observedGeneration: 3
    reason: reasonValue
    status: statusValue
    type: typeValue
  ingress:
  - hostname: hostnameValue
    ip: ipValue
    ipMode: ipModeValue
    ports:
    - error: errorValue
      port: 1
      protocol: protocolValue
  loadBalancerID: loadBalancerIDValue
  observedGeneration: 1
  skipped:
  - message: messageValue
    name: nameValue
    reason: reasonValue
