{{- $name := include "outrigger.globalName" . }}
{{- $node := include "outrigger.nodeName" . | quote }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "outrigger.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "outrigger.labels" . | nindent 4 }}
rules:
  # RBAC cannot limit a create to one name.
  - {apiGroups: [""], resources: [nodes], verbs: [create]}
  - {apiGroups: [""], resources: [nodes], resourceNames: [{{ $node }}], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [nodes/status], resourceNames: [{{ $node }}], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, delete]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  - {apiGroups: [""], resources: [services], verbs: [get, list, watch]}
  # For the callers of the kubelet API, and the CA of their certificates.
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [extension-apiserver-authentication]
    verbs: [get, list, watch]
  {{- if ne .Values.provider "mock" }}
  # What pods consume. RBAC cannot limit this to the node's own pods, as the Node authorizer does.
  - {apiGroups: [""], resources: [configmaps, secrets], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [serviceaccounts/token], verbs: [create]}
  - {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [get]}
  {{- end }}
  {{- if .Values.provisionVolumes }}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [get]}
  {{- end }}
---
{{ include "outrigger.binding" (dict "root" . "kind" "ClusterRole" "name" $name "account" .Release.Name) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: kube-node-lease
  labels: {{- include "outrigger.labels" . | nindent 4 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $node }}], verbs: [get, update, patch]}
---
{{ include "outrigger.binding" (dict "root" . "kind" "Role" "name" $name "account" .Release.Name "namespace" "kube-node-lease") }}
