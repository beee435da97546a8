# A run for a node with --report-url and --report-selector=ci=true. It is reported as running, then as timed_out.
apiVersion: v1
kind: Pod
metadata:
  name: build
  labels: {ci: "true"}
  annotations:
    outrigger/timeout: 5s
spec:
  restartPolicy: Never
  nodeSelector: {type: virtual-kubelet}
  tolerations:
    - {key: virtual-kubelet.io/provider, operator: Exists}
  containers:
    - name: main
      image: busybox
      command: [sh, -c, 'trap "exit 0" TERM; sleep 3600 & wait']
