# On ports 80 and 443 of every node, so that it needs no load balancer.
deployment:
  kind: DaemonSet
updateStrategy:
  rollingUpdate:
    maxUnavailable: 1
    maxSurge: 0
ports:
  web:
    hostPort: 80
  websecure:
    hostPort: 443
service:
  spec:
    type: ClusterIP
global:
  checkNewVersion: false
