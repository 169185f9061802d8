args:
  - --kubelet-insecure-tls # kubeadm's kubelets sign their own serving certificates
