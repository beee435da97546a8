# Two pods on two compute nodes, which meet by name and add up their ranks.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 2
  # A failure counts once, and not again for each pod that is stopped with it.
  podFailurePolicy:
    rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}]
  template:
    metadata:
      annotations: {outrigger/gang-size: "2"}
    spec:
      nodeSelector: {type: virtual-kubelet}
      tolerations: [{key: virtual-kubelet.io/provider, operator: Exists}]
      restartPolicy: Never
      subdomain: train
      containers:
        - name: main
          image: pytorch/pytorch
          env:
            - {name: MASTER_ADDR, value: train-0.train}
            - {name: MASTER_PORT, value: "29500"}
            - {name: WORLD_SIZE, value: "2"}
            - name: RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
          command:
            - python3
            - -c
            - |
              import torch, torch.distributed as dist
              dist.init_process_group("gloo")
              total = torch.tensor([dist.get_rank() + 1])
              dist.all_reduce(total)
              print("rank", dist.get_rank(), "has the sum", total.item())
          resources:
            limits: {cpu: 1, memory: 2Gi}
