{{- if .Values.storageClass.name -}}
apiVersion: storage.k8s.io/v1
kind: StorageClass
{{ include "outrigger.metadata" (dict "root" . "name" .Values.storageClass.name) }}
provisioner: outrigger/local
reclaimPolicy: {{ .Values.storageClass.reclaimPolicy }}
volumeBindingMode: WaitForFirstConsumer
# Keeps pods with such claims off the nodes that would never make their volumes.
allowedTopologies:
  - matchLabelExpressions:
      - {key: outrigger/release, values: [{{ .Release.Name | quote }}]}
{{- end }}
