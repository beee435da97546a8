apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "outrigger.labels" . | nindent 4 }}
data:
  provider.json: {{ toJson .Values.providerConfig | quote }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "outrigger.labels" . | nindent 4 }}
spec:
  # Two processes must never serve one node.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels: {{- include "outrigger.labels" . | nindent 6 }}
      app.kubernetes.io/component: node
  template:
    metadata:
      labels: {{- include "outrigger.labels" . | nindent 8 }}
        app.kubernetes.io/component: node
      annotations:
        checksum/provider-config: {{ toJson .Values.providerConfig | sha256sum | quote }}
    spec:
      serviceAccountName: {{ .Release.Name | quote }}
      containers:
        - name: node
          {{- include "outrigger.image" . | nindent 10 }}
          args:
            - --nodename={{ include "outrigger.nodeName" . }}
            - --provider={{ .Values.provider }}
            - --provider-config=/etc/outrigger/provider.json
            - --root-dir=/var/lib/outrigger
            - --node-ip=$(POD_IP)
            - --port=10250
            - --metrics-addr=:10255
            {{- if .Values.provisionVolumes }}
            - --provision-volumes
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: kubelet, containerPort: 10250}
            - {name: metrics, containerPort: 10255}
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- if eq .Values.provider "local" }}
            privileged: true
            runAsUser: 0
            {{- else }}
            {{- include "outrigger.unprivileged" . | nindent 12 }}
            {{- end }}
          volumeMounts:
            - {name: settings, mountPath: /etc/outrigger, readOnly: true}
            - {name: state, mountPath: /var/lib/outrigger}
      volumes:
        - name: settings
          configMap:
            name: {{ .Release.Name | quote }}
        - name: state
          emptyDir: {}
