{{- define "outrigger.gatewayClusterRules" }}
# To check who a node is, and that a pod is its own.
- {apiGroups: [""], resources: [nodes, pods], verbs: [get]}
- {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list]}
{{- end }}

{{- define "outrigger.gatewayRules" }}
# Its stand-ins.
- {apiGroups: [""], resources: [pods], verbs: [list, watch, create, patch, delete]}
{{- end }}

{{- if include "outrigger.hasGateway" . }}
{{- $gateway := .Values.gateway }}
{{- /* Nodes know only the namespace, so the name is fixed. */}}
{{- $name := "outrigger-gateway" }}
{{- $role := print (include "outrigger.globalName" .) ":gateway" }}
{{- $grant := dict "root" . "name" $role "account" $name }}
{{- $metadata := include "outrigger.metadata" (dict "root" . "name" $name "namespace" .Release.Namespace) }}
{{- $forwarding := include "outrigger.metadata" (dict "root" . "name" (print $name "-nodes") "namespace" .Release.Namespace) -}}
apiVersion: v1
kind: ServiceAccount
{{ $metadata }}
---
{{ include "outrigger.grant" (merge (dict "rules" (include "outrigger.gatewayClusterRules" .)) $grant) }}
---
{{ include "outrigger.grant" (merge (dict "rules" (include "outrigger.gatewayRules" .) "namespace" .Release.Namespace) $grant) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ $forwarding }}
rules:
  # SPDY needs create, and a WebSocket get.
  - {apiGroups: [""], resources: [pods/portforward], verbs: [get, create], resourceNames: [{{ $name }}-0]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ $forwarding }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-nodes}
subjects:
  {{- range $gateway.nodes }}
  - {{ toJson . }}
  {{- end }}
  {{- if include "outrigger.hasNode" . }}
  - {kind: ServiceAccount, name: {{ .Release.Name | quote }}, namespace: {{ .Release.Namespace | quote }}}
  {{- end }}
{{- with $gateway.serviceType }}
---
apiVersion: v1
kind: Service
{{ $metadata }}
spec:
  type: {{ . }}
  selector: {{- include "outrigger.labels" $ | nindent 4 }}
    app.kubernetes.io/component: gateway
  ports:
    - {name: tunnel, port: 10260, targetPort: tunnel}
{{- end }}
---
apiVersion: apps/v1
kind: StatefulSet
{{ $metadata }}
spec:
  # Two processes would lend one stand-in twice.
  replicas: 1
  serviceName: {{ $name }}
  selector:
    matchLabels: {{- include "outrigger.labels" . | nindent 6 }}
      app.kubernetes.io/component: gateway
  template:
    metadata:
      labels: {{- include "outrigger.labels" . | nindent 8 }}
        app.kubernetes.io/component: gateway
    spec:
      serviceAccountName: {{ $name }}
      {{- include "outrigger.podSpec" . | nindent 6 }}
      tolerations: {{ toJson .Values.tolerations }}
      terminationGracePeriodSeconds: 5
      containers:
        - name: gateway
          {{- include "outrigger.image" . | nindent 10 }}
          args:
            - gateway
            - --pod-ips=$(POD_IPS)
            - --spare-stand-ins={{ int $gateway.spareStandIns }}
            - --max-stand-ins={{ int $gateway.maxStandIns }}
            {{- range $gateway.podCIDRs }}
            - --cluster-cidr={{ . }}
            {{- end }}
            {{- range $gateway.serviceCIDRs }}
            - --service-cidr={{ . }}
            {{- end }}
            {{- range $gateway.extraArgs }}
            - {{ . | quote }}
            {{- end }}
          env:
            - {name: POD_IPS, valueFrom: {fieldRef: {fieldPath: status.podIPs}}}
            {{- include "outrigger.env" . | trim | nindent 12 }}
          ports:
            - {name: tunnel, containerPort: 10260}
            - {name: metrics, containerPort: 10255}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          resources: {{ toJson $gateway.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {{- include "outrigger.unprivileged" . | nindent 12 }}
{{- end }}
