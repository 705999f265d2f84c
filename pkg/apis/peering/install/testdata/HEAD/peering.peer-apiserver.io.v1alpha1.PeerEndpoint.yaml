apiVersion: peering.peer-apiserver.io/v1alpha1
kind: PeerEndpoint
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
  apis:
  - group: groupValue
    resources:
    - resourcesValue
    version: versionValue
  drain: true
  hostname: hostnameValue
  lease:
    deleteAfterExpirySeconds: 2
    deleteAfterReleaseSeconds: 3
    durationSeconds: 1
  nodeName: nodeNameValue
  ports:
  - name: nameValue
    port: 2
    protocol: protocolValue
  probe:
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
  providerID: providerIDValue
  version: versionValue
  weight: 9
  zone: zoneValue
status:
  conditions:
  - lastTransitionTime: "2004-01-01T01:01:01Z"
    message: messageValue
    observedGeneration: 3
    reason: reasonValue
    status: statusValue
    type: typeValue
  flapping:
    delaySeconds: 1
    endTime: "2002-01-01T01:01:01Z"
  instance:
    gone: true
    region: regionValue
    type: typeValue
    zone: zoneValue
  lease:
    acquireTime: "2004-01-01T01:01:01.000004Z"
    endTime: "2005-01-01T01:01:01.000005Z"
    holder: holderValue
    message: messageValue
    sequence: 3
    state: stateValue
  observedGeneration: 1
  probe:
    lastTransitionTime: "2004-01-01T01:01:01.000004Z"
    message: messageValue
    previousResult: previousResultValue
    result: resultValue
