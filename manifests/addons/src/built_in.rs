//! The kinds that every cluster serves. Without a cluster, Helm knows only their groups and versions.

/// Each with the minor that brought it, where that is later than the first that kbundle supports.
const KINDS: [(&str, u64, &str); 21] = [
    (
        "v1",
        0,
        "ConfigMap Endpoints Event LimitRange Namespace Node PersistentVolume PersistentVolumeClaim Pod",
    ),
    (
        "v1",
        0,
        "PodTemplate ReplicationController ResourceQuota Secret Service ServiceAccount",
    ),
    (
        "admissionregistration.k8s.io/v1",
        0,
        "MutatingWebhookConfiguration ValidatingWebhookConfiguration",
    ),
    (
        "admissionregistration.k8s.io/v1",
        0,
        "ValidatingAdmissionPolicy ValidatingAdmissionPolicyBinding",
    ),
    ("apiextensions.k8s.io/v1", 0, "CustomResourceDefinition"),
    ("apiregistration.k8s.io/v1", 0, "APIService"),
    (
        "apps/v1",
        0,
        "ControllerRevision DaemonSet Deployment ReplicaSet StatefulSet",
    ),
    ("autoscaling/v1", 0, "HorizontalPodAutoscaler"),
    ("autoscaling/v2", 0, "HorizontalPodAutoscaler"),
    ("batch/v1", 0, "CronJob Job"),
    ("certificates.k8s.io/v1", 0, "CertificateSigningRequest"),
    ("coordination.k8s.io/v1", 0, "Lease"),
    ("discovery.k8s.io/v1", 0, "EndpointSlice"),
    (
        "flowcontrol.apiserver.k8s.io/v1",
        0,
        "FlowSchema PriorityLevelConfiguration",
    ),
    (
        "networking.k8s.io/v1",
        0,
        "Ingress IngressClass NetworkPolicy",
    ),
    ("node.k8s.io/v1", 0, "RuntimeClass"),
    ("policy/v1", 0, "PodDisruptionBudget"),
    (
        "rbac.authorization.k8s.io/v1",
        0,
        "ClusterRole ClusterRoleBinding Role RoleBinding",
    ),
    (
        "resource.k8s.io/v1",
        34,
        "DeviceClass ResourceClaim ResourceClaimTemplate ResourceSlice",
    ),
    ("scheduling.k8s.io/v1", 0, "PriorityClass"),
    (
        "storage.k8s.io/v1",
        0,
        "CSIDriver CSINode CSIStorageCapacity StorageClass VolumeAttachment",
    ),
];

/// As Helm's `--api-versions` takes them.
pub fn apis(minor: u64) -> impl Iterator<Item = String> {
    let served = KINDS
        .into_iter()
        .filter(move |&(_, since, _)| since <= minor);
    served.flat_map(|(api, _, kinds)| {
        let kinds = kinds.split(' ').map(move |kind| format!("{api}/{kind}"));
        kinds.chain([api.to_owned()])
    })
}
