{{- define "outrigger.nodeName" -}}
{{ .Values.nodeName | default .Release.Name }}
{{- end }}

{{/* Each is empty for false. With --reuse-values, a release of 0.1 has neither value. */}}
{{- define "outrigger.hasNode" -}}
{{ if dig "enabled" true (.Values.node | default dict) }}true{{ end }}
{{- end }}
{{- define "outrigger.hasGateway" -}}
{{ if (.Values.gateway | default dict).enabled }}true{{ end }}
{{- end }}

{{- define "outrigger.adoptsNodes" -}}
{{ with .Values.manageNodes }}{{ if or .all .annotationSelector .labelSelector }}true{{ end }}{{ end }}
{{- end }}

{{/* The names of all its Nodes, as a JSON list. RBAC takes an empty one for any name. */}}
{{- define "outrigger.nodeNames" -}}
{{- $name := include "outrigger.nodeName" . }}
{{- $groups := (.Values.providerConfig | default dict).nodeGroups }}
{{- if include "outrigger.adoptsNodes" . -}}
[]
{{- else if $groups -}}
["{{ $name }}"{{ range $group := $groups }}{{ range until (int .count) }}, {{ printf "%v-%d" $group.name . | quote }}{{ end }}{{ end }}]
{{- else if .Values.nodes -}}
[{{ range until (int .Values.nodes) }}{{ if . }}, {{ end }}"{{ $name }}-{{ . }}"{{ end }}]
{{- else -}}
["{{ $name }}"]
{{- end }}
{{- end }}

{{/* Objects outside the release's namespace bear it in their names, so that releases do not collide. */}}
{{- define "outrigger.globalName" -}}
outrigger:{{ .Release.Namespace }}:{{ .Release.Name }}
{{- end }}

{{- define "outrigger.labels" -}}
app.kubernetes.io/name: outrigger
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes: root, name, and namespace unless the object has none. */}}
{{- define "outrigger.metadata" -}}
metadata:
  name: {{ .name | quote }}
  {{- with .namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "outrigger.labels" .root | nindent 4 }}
{{- end }}

{{/* A role and its binding. Takes: root, name, account, rules, and namespace unless it is for the whole cluster. */}}
{{- define "outrigger.grant" -}}
{{- $kind := empty .namespace | ternary "ClusterRole" "Role" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
{{ include "outrigger.metadata" . }}
rules: {{- .rules | trim | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
{{ include "outrigger.metadata" . }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ .name | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ .account | quote }}
    namespace: {{ .root.Release.Namespace | quote }}
{{- end }}

{{/* What the specs of the chart's pods share. */}}
{{- define "outrigger.podSpec" -}}
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
{{- $affinity := deepCopy (.Values.affinity | default dict) }}
{{- if include "outrigger.adoptsNodes" . }}
{{- /* Adopted Nodes lack the release's label, and run nothing. */}}
{{- $real := list (dict "key" "kwok.x-k8s.io/node" "operator" "DoesNotExist") (dict "key" "type" "operator" "NotIn" "values" (list "kwok")) }}
{{- range dig "nodeAffinity" "requiredDuringSchedulingIgnoredDuringExecution" "nodeSelectorTerms" list $affinity }}
{{- $_ := set . "matchExpressions" (concat (.matchExpressions | default list) $real) }}
{{- end }}
{{- end }}
affinity: {{ toJson $affinity }}
{{- with .Values.priorityClassName }}
priorityClassName: {{ . | quote }}
{{- end }}
{{- end }}

{{- define "outrigger.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "outrigger.env" -}}
{{- if .Values.otlp.endpoint }}
- {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ .Values.otlp.endpoint | quote }}}
- {name: OTEL_EXPORTER_OTLP_PROTOCOL, value: {{ .Values.otlp.protocol | quote }}}
{{- end }}
{{- with .Values.otlp.headersSecret }}
- name: OTEL_EXPORTER_OTLP_HEADERS
  valueFrom: {secretKeyRef: {name: {{ . | quote }}, key: headers}}
{{- end }}
{{- range .Values.env }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* The user is the image's, 65532, unless the cluster assigns one. */}}
{{- define "outrigger.unprivileged" -}}
runAsNonRoot: true
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}
