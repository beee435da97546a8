# Three pods that start one at a time, each when the one before is Ready, and stop in reverse.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: solver
spec:
  replicas: 3
  selector:
    matchLabels: {app: solver}
  template:
    metadata:
      labels:
        app: solver
        outrigger/group: licence
    spec:
      nodeSelector: {type: virtual-kubelet}
      tolerations:
        - {key: virtual-kubelet.io/provider, operator: Exists}
      containers:
        - name: main
          image: busybox
          command: [sh, -c, 'trap "exit 0" TERM; sleep 2; touch /tmp/licensed; sleep 3600 & wait']
          readinessProbe:
            exec:
              command: [test, -e, /tmp/licensed]
            periodSeconds: 1
