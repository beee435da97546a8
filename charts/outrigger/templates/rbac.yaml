{{- /* What concerns pods, and so can be held to their namespace. */}}
{{- define "outrigger.podRules" }}
- {apiGroups: [""], resources: [pods], verbs: [list, watch, delete]}
- {apiGroups: [""], resources: [pods/status], verbs: [patch]}
- {apiGroups: [""], resources: [events], verbs: [create, patch]}
{{- if ne .Values.provider "mock" }}
# What pods consume. RBAC cannot limit this to the node's own pods, as the Node authorizer does.
- {apiGroups: [""], resources: [configmaps, secrets], verbs: [list, watch]}
- {apiGroups: [""], resources: [serviceaccounts/token], verbs: [create]}
- {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get]}
{{- end }}
{{- end }}

{{- define "outrigger.clusterRules" }}
{{- $nodes := include "outrigger.nodeNames" . }}
# RBAC cannot limit a create to one name.
- {apiGroups: [""], resources: [nodes], verbs: [create]}
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch], resourceNames: {{ $nodes }}}
- {apiGroups: [""], resources: [nodes/status], verbs: [patch], resourceNames: {{ $nodes }}}
{{- if or .Values.nodes (include "outrigger.adoptsNodes" .) (.Values.providerConfig | default dict).nodeGroups }}
# A fleet has one watch for all its Nodes.
- {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
{{- end }}
# This role owns the Nodes.
- apiGroups: [rbac.authorization.k8s.io]
  resources: [clusterroles]
  verbs: [get]
  resourceNames: [{{ include "outrigger.globalName" . | quote }}]
# Its UID tells this cluster from others.
- {apiGroups: [""], resources: [services], verbs: [get], resourceNames: [kubernetes]}
# For the callers of the kubelet API, and the CA of their certificates.
- {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
- {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
- {apiGroups: [""], resources: [configmaps], verbs: [list, watch], resourceNames: [extension-apiserver-authentication]}
{{- if ne .Values.provider "mock" }}
# For pods' variables, claims and runtime classes.
- {apiGroups: [""], resources: [services], verbs: [list, watch]}
- {apiGroups: [""], resources: [persistentvolumes], verbs: [get]}
- {apiGroups: [node.k8s.io], resources: [runtimeclasses], verbs: [get]}
{{- end }}
{{- if .Values.rotateServerCertificates }}
- {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [create, list, watch]}
{{- end }}
{{- if .Values.provisionVolumes }}
- {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [list, watch]}
- {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, delete]}
- {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [get]}
{{- if .Values.podNamespace }}
- {apiGroups: [""], resources: [events], verbs: [create, patch]}
{{- end }}
{{- end }}
{{- if not .Values.podNamespace }}
{{- include "outrigger.podRules" . }}
{{- end }}
{{- end }}

{{- define "outrigger.leaseRules" }}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [{{ if or .Values.leaderElect (include "outrigger.adoptsNodes" .) }}get, {{ end }}patch], resourceNames: {{ include "outrigger.nodeNames" . }}}
{{- end }}

{{- if include "outrigger.hasNode" . }}
{{- $name := include "outrigger.globalName" . }}
{{- $grant := dict "root" . "name" $name "account" .Release.Name -}}
apiVersion: v1
kind: ServiceAccount
{{ include "outrigger.metadata" (dict "root" . "name" .Release.Name "namespace" .Release.Namespace) }}
---
{{ include "outrigger.grant" (merge (dict "rules" (include "outrigger.clusterRules" .)) $grant) }}
---
{{ include "outrigger.grant" (merge (dict "rules" (include "outrigger.leaseRules" .) "namespace" "kube-node-lease") $grant) }}
{{- with .Values.podNamespace }}
---
{{ include "outrigger.grant" (merge (dict "rules" (include "outrigger.podRules" $) "namespace" . "name" (print $name ":pods")) $grant) }}
{{- end }}
{{- end }}
