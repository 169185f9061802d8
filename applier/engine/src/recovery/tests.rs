use serde_json::json;

#[test]
fn a_backup_finds_the_files_that_flags_name_in_mounted_directories() {
    let config = json!({"apiServer": {
     "extraArgs": [
      {"name": "audit-policy-file", "value": "/policy/audit.yaml"},
      {"name": "audit-log-path", "value": "/policy/audit.log"},
      {"name": "oidc-ca-file", "value": "/etc/kubernetes/pki/oidc.crt"},
     ],
     "extraVolumes": [
      {"hostPath": "/srv/policy", "mountPath": "/policy"},
      {"hostPath": "/srv/one", "mountPath": "/one", "pathType": "File"},
     ],
    }});
    assert_eq!(
        super::backup::mounted_files(&config),
        [
            "/etc/kubernetes/pki/oidc.crt",
            "/srv/one",
            "/srv/policy/audit.yaml"
        ]
    );
}
