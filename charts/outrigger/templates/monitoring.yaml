{{- if .Values.serviceMonitor.enabled }}
{{- /* A release's name may hold dots and begin with a digit, and a Service's may not. */}}
{{- $name := print "metrics-" .Release.Name | replace "." "-" }}
{{- $metadata := include "outrigger.metadata" (dict "root" . "name" $name "namespace" .Release.Namespace) -}}
apiVersion: v1
kind: Service
{{ $metadata }}
spec:
  clusterIP: None
  selector: {{- include "outrigger.labels" . | nindent 4 }}
    {{- if not (include "outrigger.hasGateway" .) }}
    app.kubernetes.io/component: node
    {{- end }}
  ports:
    - {name: metrics, port: {{ .Values.ports.metrics }}, targetPort: metrics}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ $metadata }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels: {{- include "outrigger.labels" . | nindent 6 }}
  endpoints:
    - {port: metrics, interval: {{ .Values.serviceMonitor.interval }}}
{{- end }}
