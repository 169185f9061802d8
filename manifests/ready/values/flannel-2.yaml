podCidr: "${kbundle.pod-cidr-v4}"
podCidrv6: "${kbundle.pod-cidr-v6}"
flannel:
  args:
    - --ip-masq
    - --kube-subnet-mgr
    # Without this, flanneld needs a default route. Every node routes this address by its node IP's interface.
    - "--iface-can-reach=${kbundle.service-network}"
