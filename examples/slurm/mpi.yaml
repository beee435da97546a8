# Four MPI ranks on two compute nodes. Use any image with Open MPI and mpi4py, such as Debian with python3-mpi4py.
apiVersion: batch/v1
kind: Job
metadata:
  name: all-reduce
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    metadata:
      annotations: {outrigger/gang-size: "2", outrigger/mpi-ranks: "2"}
    spec:
      nodeSelector: {type: virtual-kubelet}
      tolerations: [{key: virtual-kubelet.io/provider, operator: Exists}]
      restartPolicy: Never
      containers:
        - name: main
          image: registry.example.org/mpi4py:1
          command:
            - python3
            - -c
            - |
              from mpi4py import MPI
              world = MPI.COMM_WORLD
              print(f"rank {world.rank} of {world.size} has the sum {world.allreduce(world.rank + 1)}")
          resources:
            limits: {cpu: 2, memory: 1Gi}
