# A pod for the virtual node. The image `host` is the node's own programs, read-only, so no registry is needed.
apiVersion: v1
kind: Pod
metadata:
  name: hello
spec:
  nodeSelector:
    type: virtual-kubelet
  tolerations:
    - key: virtual-kubelet.io/provider
      operator: Exists
  restartPolicy: Never
  containers:
    - name: hello
      image: host
      command:
        - sh
        - -c
        - echo "Hello from pod $POD on node $NODE. I am process $$$$ of a container."
      env:
        - name: POD
          valueFrom:
            fieldRef:
              fieldPath: metadata.name
        - name: NODE
          valueFrom:
            fieldRef:
              fieldPath: spec.nodeName
