use super::Backup;

/// Its keys and its snapshot are stand-ins.
#[test]
fn the_first_releases_backup_is_read() {
    let path = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../tests/fixtures/formats/backup-v1.backup"
    );
    let backup = Backup::open(path.as_ref(), &[]).unwrap();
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
