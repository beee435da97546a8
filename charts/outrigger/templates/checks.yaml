{{- /* Values that do not go together. A schema could refuse them too, but could not say why. */}}
{{- with .Values }}
{{- if and (include "outrigger.adoptsNodes" $) (ne .provider "mock") }}
{{- fail "manageNodes: only the provider mock adopts Nodes" }}
{{- end }}
{{- if and .nodes (ne .provider "mock") }}
{{- fail "nodes: only the provider mock runs a fleet" }}
{{- end }}
{{- if and (eq .provider "slurm") (not (and .sshSecret (dig "ssh" "destination" "" (.providerConfig | default dict)) .providerConfig.workDir)) }}
{{- fail "provider slurm: set sshSecret, providerConfig.ssh.destination and providerConfig.workDir" }}
{{- end }}
{{- if ne (eq .provider "remote") (not (empty .remoteKubeconfigSecret)) }}
{{- fail "provider remote and remoteKubeconfigSecret go together" }}
{{- end }}
{{- if and .leaderElect (eq .provider "local") }}
{{- fail "leaderElect: the pods of the provider local run inside the node's own pod, where no second replica reaches them" }}
{{- end }}
{{- if and .leaderElect .stateClaim }}
{{- fail "set leaderElect or stateClaim, not both: each replica needs a root folder of its own" }}
{{- end }}
{{- if and .tlsSecret .rotateServerCertificates }}
{{- fail "set tlsSecret or rotateServerCertificates, not both" }}
{{- end }}
{{- if and .storageClass.name (not .provisionVolumes) }}
{{- fail "storageClass.name: also set provisionVolumes, or nothing makes its volumes" }}
{{- end }}
{{- if and .provisionVolumes (eq .provider "local") (not .stateClaim) }}
{{- fail "provisionVolumes: also set stateClaim, or the volumes' data goes with the node's pod" }}
{{- end }}
{{- if and .hostNetwork (eq (int .ports.kubelet) 10250) }}
{{- fail "hostNetwork: choose another ports.kubelet, as the machine's own kubelet holds 10250" }}
{{- end }}
{{- end }}
