{{- if .Values.failover.enabled }}
{{- $name := printf "%s:failover" (include "outrigger.globalName" .) }}
{{- $account := printf "%s-failover" .Release.Name }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $account }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "outrigger.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "outrigger.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, delete]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [list, create, patch]}
---
{{ include "outrigger.binding" (dict "root" . "kind" "ClusterRole" "name" $name "account" $account) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $account }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "outrigger.labels" . | nindent 4 }}
spec:
  # Each process counts its own deletions against the cap.
  replicas: 1
  selector:
    matchLabels: {{- include "outrigger.labels" . | nindent 6 }}
      app.kubernetes.io/component: failover
  template:
    metadata:
      labels: {{- include "outrigger.labels" . | nindent 8 }}
        app.kubernetes.io/component: failover
    spec:
      serviceAccountName: {{ $account }}
      # It must leave a dead node sooner than the usual five minutes.
      tolerations:
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
      containers:
        - name: failover
          {{- include "outrigger.image" . | nindent 10 }}
          args: {{ prepend .Values.failover.extraArgs "failover" | toJson }}
          env: {{ toJson .Values.env }}
          resources: {{- toYaml .Values.failover.resources | nindent 12 }}
          securityContext: {{- include "outrigger.unprivileged" . | nindent 12 }}
{{- end }}
