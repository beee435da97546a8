# Three members that keep their data. The node needs --provision-volumes.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: outrigger-local
provisioner: outrigger/local
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: store
spec:
  replicas: 3
  serviceName: store
  selector:
    matchLabels: {app: store}
  template:
    metadata:
      labels: {app: store}
      annotations:
        # Each member runs, but is not Ready until this is changed or removed on its pod.
        pod.alpha.kubernetes.io/initialized: "false"
    spec:
      nodeSelector: {type: virtual-kubelet}
      tolerations:
        - {key: virtual-kubelet.io/provider, operator: Exists}
      containers:
        - name: main
          image: busybox
          command: [sh, -c, 'trap "exit 0" TERM; echo started >> /data/starts; cat /data/starts; sleep 3600 & wait']
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        storageClassName: outrigger-local
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
