# 1,000 mock nodes: outrigger dev --provider mock --provider-config examples/fleet.yaml
randomSeed: 1
nodeGroups:
  - name: small
    count: 600
    cpu: 4
    memory: 16Gi
    zones: [zone-a, zone-b, zone-c]
  - name: large
    count: 350
    cpu: 32
    memory: 128Gi
    zones: [zone-a, zone-b]
    labels: {capacity-type: spot}
  - name: gpu
    count: 50
    cpu: 96
    memory: 1Ti
    others: {nvidia.com/gpu: 8}
    zones: [zone-a]
    taints: [{key: nvidia.com/gpu, effect: NoSchedule}]
nodeScripts:
  - selector: outrigger/node-group=gpu
    bootAfter: 10s..30s
  - selector: capacity-type=spot
    notReadyEvery: 1h
    notReadyFor: 1m..5m
    notReadyRate: 5%
podScripts:
  - startAfter: 500ms..2s
    stopAfter: 1s
    cpu: 40%..90%
  - selector: batch.kubernetes.io/job-name
    runFor: 10s..1m
    failureRate: 2%
