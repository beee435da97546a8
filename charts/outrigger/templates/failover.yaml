{{- define "outrigger.failoverRules" }}
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [pods], verbs: [list, watch, delete]}
- {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get]}
- {apiGroups: [""], resources: [events], verbs: [list, create, patch]}
{{- end }}

{{- if .Values.failover.enabled }}
{{- $role := print (include "outrigger.globalName" .) ":failover" }}
{{- $account := print .Release.Name "-failover" }}
{{- $metadata := include "outrigger.metadata" (dict "root" . "name" $account "namespace" .Release.Namespace) -}}
apiVersion: v1
kind: ServiceAccount
{{ $metadata }}
---
{{ include "outrigger.grant" (dict "root" . "name" $role "account" $account "rules" (include "outrigger.failoverRules" .)) }}
---
apiVersion: apps/v1
kind: Deployment
{{ $metadata }}
spec:
  # Two processes at once would not count each other's deletions against the cap.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels: {{- include "outrigger.labels" . | nindent 6 }}
      app.kubernetes.io/component: failover
  template:
    metadata:
      labels: {{- include "outrigger.labels" . | nindent 8 }}
        app.kubernetes.io/component: failover
    spec:
      serviceAccountName: {{ $account | quote }}
      {{- include "outrigger.podSpec" . | nindent 6 }}
      tolerations:
        # It must leave a dead node sooner than the usual five minutes.
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
        {{- range .Values.tolerations }}
        - {{ toJson . }}
        {{- end }}
      containers:
        - name: failover
          {{- include "outrigger.image" . | nindent 10 }}
          args: {{ prepend (.Values.failover.extraArgs | default list) "failover" | toJson }}
          {{- with include "outrigger.env" . | trim }}
          env: {{- . | nindent 12 }}
          {{- end }}
          resources: {{ toJson .Values.failover.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {{- include "outrigger.unprivileged" . | nindent 12 }}
{{- end }}
