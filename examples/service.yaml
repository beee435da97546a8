# Two replicas behind a Service, and a client that calls it by name. It needs `outrigger dev --services`, or another node
# with `network: cluster`. The image `host` is the node's own programs, of which this uses perl.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  replicas: 2
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      nodeSelector: {type: virtual-kubelet}
      tolerations: [{key: virtual-kubelet.io/provider, operator: Exists}]
      terminationGracePeriodSeconds: 1
      containers:
        - name: web
          image: host
          command:
            - perl
            - -MIO::Socket::INET
            - -e
            - |
              $server = IO::Socket::INET->new(LocalPort => 8080, Listen => 64) or die $!;
              while ($caller = $server->accept) { print $caller "$ENV{HOSTNAME} at ", $caller->sockhost, "\n"; close $caller }
          readinessProbe:
            tcpSocket: {port: 8080}
            periodSeconds: 1
---
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  selector: {app: web}
  ports: [{port: 80, targetPort: 8080}]
---
apiVersion: v1
kind: Pod
metadata:
  name: client
spec:
  nodeSelector: {type: virtual-kubelet}
  tolerations: [{key: virtual-kubelet.io/provider, operator: Exists}]
  restartPolicy: Never
  containers:
    - name: client
      image: host
      command:
        - perl
        - -MIO::Socket::INET
        - -e
        - |
          until (keys %seen == 2) {
            $web = IO::Socket::INET->new("web:80") or sleep(1), next;
            $answer = <$web>;
            print "web:80 is answered by $answer" if $answer and not $seen{$answer}++;
          }
