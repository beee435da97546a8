image:
  # An image whose entry point is the outrigger program. None is published: build and push your own.
  repository: outrigger
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent

# The name of the virtual node. The release's name if empty.
nodeName: ""
# mock runs nothing. local runs real containers inside the node's own pod, which is then privileged.
provider: mock
# The provider's settings file.
providerConfig: {}
# Makes volumes for the provisioner outrigger/local, and grants the rights for that. See docs/stateful.md.
provisionVolumes: false
# More flags for the node.
extraArgs: []
# More variables, such as OTEL_EXPORTER_OTLP_ENDPOINT, as a list of name and value.
env: []
resources: {}

# The failover controller. Read docs/failover.md first: it can let two pods write to one volume.
failover:
  enabled: false
  extraArgs: []
  resources: {}
