use serde_json::json;

use super::{archive::Backup, files_named_in, used_files};

#[test]
fn a_backup_finds_the_files_that_a_running_component_uses() {
    let command = [
        "kube-apiserver",
        "--audit-policy-file=/policy/audit.yaml",
        "--audit-log-path=/policy/audit.log",
        "--encryption-provider-config=/etc/kubernetes/pki/at-rest.json",
        "--tls-cert-file=/etc/kubernetes/pki/apiserver.crt",
    ];
    let mounts = [
        ("a", "/policy"),
        ("b", "/one"),
        ("c", "/etc/kubernetes/pki"),
    ]
    .map(|(name, path)| json!({"name": name, "mountPath": path}));
    let pod = json!({"spec": {
        "containers": [{"image": "a", "command": command, "volumeMounts": mounts}],
        "volumes": [
            {"name": "a", "hostPath": {"path": "/srv/policy"}},
            {"name": "b", "hostPath": {"path": "/srv/one", "type": "File"}},
            {"name": "c", "hostPath": {"path": "/etc/kubernetes/pki"}},
        ],
    }});
    let pod = kbundle_protocol::StaticPod::of(&pod).unwrap();
    let admission =
        "plugins:\n- path: image.yaml\n- configuration: {kubeConfigFile: /policy/hook.conf}";
    assert_eq!(
        files_named_in(&pod, "/srv/policy/admission.yaml".as_ref(), admission),
        ["/srv/policy/hook.conf", "/srv/policy/image.yaml"].map(std::path::PathBuf::from)
    );
    assert_eq!(
        used_files(&pod),
        [
            "/etc/kubernetes/pki/at-rest.json",
            "/srv/one",
            "/srv/policy/audit.yaml"
        ]
        .map(std::path::PathBuf::from)
        .into()
    );
}

/// Its keys and its snapshot are stand-ins.
#[test]
fn the_first_releases_backup_is_read() {
    let path = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../tests/fixtures/formats/backup-v1.backup"
    );
    let backup = Backup::open(path.as_ref()).unwrap();
    assert_eq!(
        (
            backup.cluster(),
            backup.pki().len(),
            backup.mounted_files().len()
        ),
        ("dc1", 8, 1)
    );
    assert_eq!(
        backup.state().record.unwrap().vip,
        Some([10, 103, 97, 2].into())
    );
    assert_eq!(backup.state().config["kubernetesVersion"], "v1.34.3");
    assert_eq!(backup.snapshot_piece(0, 8).unwrap(), b"snapshot");
}
