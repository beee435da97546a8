{{- define "outrigger.nodeName" -}}
{{ .Values.nodeName | default .Release.Name }}
{{- end }}

{{/* Objects outside the release's namespace bear it in their names, so that releases do not collide. */}}
{{- define "outrigger.globalName" -}}
outrigger:{{ .Release.Namespace }}:{{ .Release.Name }}
{{- end }}

{{- define "outrigger.image" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "outrigger.labels" -}}
app.kubernetes.io/name: outrigger
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "outrigger.unprivileged" -}}
runAsNonRoot: true
runAsUser: 65532
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Binds a role to a service account of the release. Takes: root, kind (Role or ClusterRole), name, account, namespace. */}}
{{- define "outrigger.binding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}Binding
metadata:
  name: {{ .name }}
  {{- with .namespace }}
  namespace: {{ . }}
  {{- end }}
  labels: {{- include "outrigger.labels" .root | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ .kind }}
  name: {{ .name }}
subjects:
  - kind: ServiceAccount
    name: {{ .account | quote }}
    namespace: {{ .root.Release.Namespace | quote }}
{{- end }}
