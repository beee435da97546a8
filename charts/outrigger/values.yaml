# docs/chart.md describes these values, and values.schema.json checks them.

image:
  # None is published: `make image` or the Dockerfile builds one.
  repository: outrigger
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The virtual node.

node:
  # False installs only the gateway or the failover controller.
  enabled: true
# The release's name if empty. Never that of another node.
nodeName: ""
# More labels for the node.
nodeLabels: {}
# Lets any pod be scheduled to the node.
disableTaint: false
# Runs only the pods of this namespace, and has no rights to the pods and Secrets of others.
podNamespace: ""
# mock runs nothing, slurm runs jobs over ssh, remote runs pods in another cluster, and local runs containers inside the
# node's own, privileged pod.
provider: mock
# The provider's settings. For mock, the entry of one node, such as {cpu: 64, pods: 1000}, and beside it nodeGroups,
# nodeScripts, podScripts and randomSeed.
providerConfig: {}
# For mock: a fleet of so many nodes, named NAME-0 and up. 0 is one node, named NAME.
nodes: 0
# For mock: serves the Nodes that match both selectors, or all that nobody holds, as kwok does.
manageNodes:
  # Such as kwok.x-k8s.io/node=fake.
  annotationSelector: ""
  labelSelector: ""
  all: false
# Runs a second replica, which takes over if the first fails. Not for local.
leaderElect: false

# For slurm: a Secret that becomes ~/.ssh, with a key such as id_ed25519, known_hosts, and perhaps config.
sshSecret: ""
# For remote: a Secret whose key `kubeconfig` leads to the other cluster.
remoteKubeconfigSecret: ""
# A Secret of the type kubernetes.io/tls with the serving certificate. Without one it is self-signed.
tlsSecret: ""
# Requests the serving certificate from the cluster instead. Each request needs an approval.
rotateServerCertificates: false
# A PersistentVolumeClaim for the node's root folder, which otherwise goes with its pod.
stateClaim: ""

# Makes volumes for the provisioner outrigger/local.
provisionVolumes: false
storageClass:
  # Creates a StorageClass of this name for that provisioner.
  name: ""
  reclaimPolicy: Delete

otlp:
  # Turns the export of traces on.
  endpoint: ""
  protocol: http/protobuf
  # A Secret whose key `headers` holds NAME=VALUE,... for the collector.
  headersSecret: ""

# For the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

# Read docs/failover.md first: it can let two pods write to one volume.
failover:
  enabled: false
  extraArgs: []
  resources:
    requests: {cpu: 10m, memory: 32Mi}

# Lets nodes anywhere join the cluster's network; see docs/network.md. A namespace holds one gateway.
gateway:
  enabled: false
  # Who may open a tunnel. Each must still prove which node it is.
  nodes:
    - {kind: Group, name: "system:nodes", apiGroup: rbac.authorization.k8s.io}
  # The ranges of the cluster's pods. If empty, the /16 around the gateway's own address.
  podCIDRs: []
  # The ranges of its Services. If empty, its ServiceCIDR objects.
  serviceCIDRs: []
  # Stand-ins that wait for a pod, and the most in all.
  spareStandIns: 4
  maxStandIns: 1000
  # NodePort or LoadBalancer makes a Service for nodes' --gateway-address.
  serviceType: ""
  extraArgs: []
  resources:
    requests: {cpu: 50m, memory: 64Mi}

# The node's own pod.

extraArgs: []
env: []
extraVolumes: []
extraVolumeMounts: []
resources:
  requests: {cpu: 50m, memory: 64Mi}
ports:
  kubelet: 10250
  metrics: 10255
# For an API server that cannot reach pods' addresses. The machine's own kubelet holds port 10250, so choose another.
hostNetwork: false
podAnnotations: {}
priorityClassName: ""
nodeSelector:
  kubernetes.io/os: linux
tolerations: []
# A node whose own pod was scheduled to it would never start again.
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: outrigger/release, operator: DoesNotExist}
