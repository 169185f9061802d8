podCidr: "${kbundle.pod-cidr-v4}"
podCidrv6: "${kbundle.pod-cidr-v6}"
