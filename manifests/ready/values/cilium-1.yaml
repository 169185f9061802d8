# To do without kube-proxy, put this in hosts.toml:
#   cluster.kube-proxy = "none"
#   addon.cilium.values.kubeProxyReplacement = true
k8sServiceHost: "${kbundle.api-host}"
k8sServicePort: "${kbundle.api-port}"
ipam:
  mode: kubernetes
operator:
  replicas: 1 # a second would never be ready on a single node
