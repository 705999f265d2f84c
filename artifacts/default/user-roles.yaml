# Only reading joins the host cluster's view, edit and admin roles: whoever writes a peer aims traffic.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: peer-apiserver:viewer
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
- apiGroups: [peering.peer-apiserver.io]
  resources: [peerendpoints, lbbindings]
  verbs: [get, list, watch]
- apiGroups: [peering.peer-apiserver.io]
  resources: [peerendpoints/lease, peerendpoints/status, lbbindings/status, lbbindings/backends]
  verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: peer-apiserver:operator
rules:
- apiGroups: [peering.peer-apiserver.io]
  resources: [peerendpoints, lbbindings]
  verbs: [get, list, watch, create, update, patch, delete, deletecollection]
- apiGroups: [peering.peer-apiserver.io]
  resources: [peerendpoints/lease, peerendpoints/status, lbbindings/status, lbbindings/backends]
  verbs: [get]
---
# This covers every peer of a namespace. A certificate from "peer-apiserver issue peer" covers one.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: peer-apiserver:agent
rules:
- apiGroups: [peering.peer-apiserver.io]
  resources: [peerendpoints]
  verbs: [get, list, watch, create, update, patch]
- apiGroups: [peering.peer-apiserver.io]
  resources: [peerendpoints/lease]
  verbs: [get, create]
