{{- if include "outrigger.hasNode" . }}
{{- $metadata := include "outrigger.metadata" (dict "root" . "name" .Release.Name "namespace" .Release.Namespace) }}
{{- $node := include "outrigger.nodeName" . }}
{{- $isLocal := eq .Values.provider "local" }}
{{- $settings := .Values.providerConfig }}
{{- if .Values.remoteKubeconfigSecret }}
{{- $settings = merge (dict "kubeconfig" "/etc/outrigger/remote/kubeconfig") ($settings | default dict) }}
{{- end }}
{{- if $settings }}
{{- if eq .Values.provider "mock" }}
{{- $own := omit $settings "nodeGroups" "nodeScripts" "podScripts" "randomSeed" }}
{{- $settings = pick $settings "nodeGroups" "nodeScripts" "podScripts" "randomSeed" }}
{{- if $own }}
{{- $settings = set $settings $node $own }}
{{- end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
{{ $metadata }}
data:
  provider.json: {{ toJson $settings | quote }}
---
{{- end }}
apiVersion: apps/v1
kind: Deployment
{{ $metadata }}
spec:
  # Two processes must never serve one node, not even while leaderElect is turned on or off.
  replicas: {{ if .Values.leaderElect }}2{{ else }}1{{ end }}
  strategy:
    type: Recreate
  selector:
    matchLabels: {{- include "outrigger.labels" . | nindent 6 }}
      app.kubernetes.io/component: node
  template:
    metadata:
      labels: {{- include "outrigger.labels" . | nindent 8 }}
        app.kubernetes.io/component: node
      annotations: {{ merge (dict "checksum/provider-config" (toJson $settings | sha256sum)) (.Values.podAnnotations | default dict) | toJson }}
    spec:
      serviceAccountName: {{ .Release.Name | quote }}
      {{- include "outrigger.podSpec" . | nindent 6 }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- if .Values.leaderElect }}
      # The kernel would not kill a stalled leader that is the first process of its PID namespace.
      shareProcessNamespace: true
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "outrigger.labels" . | nindent 14 }}
              app.kubernetes.io/component: node
      {{- end }}
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- if and (not $isLocal) (or .Values.sshSecret .Values.remoteKubeconfigSecret .Values.tlsSecret .Values.stateClaim) }}
      securityContext: {fsGroup: 65532, fsGroupChangePolicy: OnRootMismatch}
      {{- end }}
      containers:
        - name: node
          {{- include "outrigger.image" . | nindent 10 }}
          args:
            - --nodename={{ $node }}
            - --node-owner={{ include "outrigger.globalName" . }}
            - --node-labels=outrigger/release={{ .Release.Name }}{{ range $key, $value := .Values.nodeLabels }},{{ $key }}={{ $value }}{{ end }}
            - --node-ip=$(POD_IP)
            - --port={{ .Values.ports.kubelet }}
            - --metrics-addr=:{{ .Values.ports.metrics }}
            - --root-dir=/var/lib/outrigger
            - --provider={{ .Values.provider }}
            {{- if $settings }}
            - --provider-config=/etc/outrigger/settings/provider.json
            {{- end }}
            {{- with .Values.nodes }}
            - --nodes={{ . }}
            {{- end }}
            {{- with .Values.manageNodes }}
            {{- with .annotationSelector }}
            - {{ print "--manage-nodes-with-annotation-selector=" . | quote }}
            {{- end }}
            {{- with .labelSelector }}
            - {{ print "--manage-nodes-with-label-selector=" . | quote }}
            {{- end }}
            {{- if .all }}
            - --manage-all-nodes
            {{- end }}
            {{- end }}
            {{- if .Values.leaderElect }}
            - --leader-elect
            {{- end }}
            {{- with .Values.podNamespace }}
            - --namespace={{ . }}
            {{- end }}
            {{- if .Values.disableTaint }}
            - --disable-taint
            {{- end }}
            {{- if .Values.tlsSecret }}
            - --tls-cert-file=/etc/outrigger/tls/tls.crt
            - --tls-private-key-file=/etc/outrigger/tls/tls.key
            {{- end }}
            {{- if .Values.rotateServerCertificates }}
            - --rotate-server-certificates
            {{- end }}
            {{- if .Values.provisionVolumes }}
            - --provision-volumes
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            {{- include "outrigger.env" . | trim | nindent 12 }}
          ports:
            - {name: kubelet, containerPort: {{ .Values.ports.kubelet }}}
            - {name: metrics, containerPort: {{ .Values.ports.metrics }}}
          # Liveness does not depend on the API server or the backend: a restart would mend neither.
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            {{- if $isLocal }}
            privileged: true
            runAsUser: 0
            runAsGroup: 0
            readOnlyRootFilesystem: true
            {{- else }}
            {{- include "outrigger.unprivileged" . | nindent 12 }}
            {{- end }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/outrigger}
            {{- if $settings }}
            - {name: settings, mountPath: /etc/outrigger/settings, readOnly: true}
            {{- end }}
            {{- if .Values.tlsSecret }}
            - {name: tls, mountPath: /etc/outrigger/tls, readOnly: true}
            {{- end }}
            {{- if .Values.remoteKubeconfigSecret }}
            - {name: remote, mountPath: /etc/outrigger/remote, readOnly: true}
            {{- end }}
            {{- if .Values.sshSecret }}
            - {name: ssh, mountPath: /home/outrigger/.ssh, readOnly: true}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        {{- with .Values.stateClaim }}
        - {name: state, persistentVolumeClaim: {claimName: {{ . | quote }}}}
        {{- else }}
        - {name: state, emptyDir: {}}
        {{- end }}
        {{- if $settings }}
        - {name: settings, configMap: {name: {{ .Release.Name | quote }}}}
        {{- end }}
        {{- with .Values.tlsSecret }}
        - {name: tls, secret: {secretName: {{ . | quote }}, defaultMode: 0440}}
        {{- end }}
        {{- with .Values.remoteKubeconfigSecret }}
        - {name: remote, secret: {secretName: {{ . | quote }}, defaultMode: 0440}}
        {{- end }}
        {{- with .Values.sshSecret }}
        # ssh lets a group read a key that is not the user's own file.
        - {name: ssh, secret: {secretName: {{ . | quote }}, defaultMode: 0440}}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
