use super::{Desk, image};

#[test]
#[ignore = "needs root and the lab: run tests/run"]
fn the_sbom_is_valid_by_the_schema_and_syft_reads_it() {
    let desk = Desk::new();
    let check = concat!(
        "/usr/bin/python3 '",
        env!("CARGO_MANIFEST_DIR"),
        "/fixtures/check-cyclonedx.py' \"$TOOLS/cyclonedx\""
    );
    desk.sh(&format!(
        "kbundle sbom \"$STANDARD\" >sbom.json; {check} sbom.json"
    ))
    .success();
    desk.sh(&format!(
        "sed s/SHA-256/SHA256/ sbom.json >wrong.json; {check} wrong.json"
    ))
    .exits(1)
    .says("ValidationError");

    let read = desk.json("syft convert sbom.json -o syft-json");
    let packages = read["artifacts"].as_array().unwrap();
    for (name, purl) in [
        ("kubelet", "pkg:generic/kubelet@1.34.3?"),
        ("registry.k8s.io/etcd", "pkg:oci/etcd@sha256"),
    ] {
        let package = packages.iter().find(|package| package["name"] == name);
        assert!(
            package.expect(name)["purl"]
                .as_str()
                .unwrap()
                .starts_with(purl),
            "{package:?}"
        );
    }
}

#[test]
#[ignore = "needs root and the lab: run tests/run"]
fn extracted_programs_run_and_extracted_images_are_scanned() {
    let desk = Desk::new();
    desk.sh("kbundle inspect \"$STANDARD\" --extract kubectl -o tools; tools/bin/kubectl version --client").success().says("v1.34.3");
    desk.sh("kbundle inspect \"$STANDARD\" --extract coredns -o coredns; syft oci-dir:coredns")
        .success()
        .says("github.com/miekg/dns");

    let inspected = desk.json("kbundle inspect \"$STANDARD\" --json");
    let copied = desk.json(
        "kbundle -q inspect \"$STANDARD\" --extract images -o layout >&2
        skopeo copy -q oci:layout:docker.io/library/busybox:1.37 dir:copied; cat copied/manifest.json",
    );
    assert_eq!(
        copied["config"]["digest"],
        image(&inspected, "docker.io/library/busybox")["config"]["digest"]
    );
    desk.sh("jq '.manifests | length' layout/index.json")
        .success()
        .says("8");
}

#[test]
#[ignore = "needs root and the lab: run tests/run"]
fn the_schemas_take_valid_files_and_refuse_a_misspelt_key() {
    let desk = Desk::new();
    let prelude = concat!(
        "root='",
        env!("CARGO_MANIFEST_DIR"),
        "/..'; fixtures=$root/tests/fixtures\n",
        r#"check() { kbundle generate schema "$1" >schema.json; shift; /usr/bin/python3 "$fixtures/check-toml.py" schema.json "$@"; }"#
    );
    let valid = r#"kbundle init new/site; kbundle init new/local --local
        for old in Clusterfile kubekey.yaml kubespray/hosts.yaml; do kbundle init "new/${old%/*}" --from "$fixtures/imports/$old"; done
        check hosts new/*/hosts.toml "$fixtures/formats/inventory-v1.toml"
        check kbundle new/*/kbundle.toml "$root"/manifests/ready/*.toml "$fixtures/formats/manifest-v1.toml""#;
    desk.sh(&format!("{prelude}\n{valid}")).success();
    desk.sh(&format!(
        "{prelude}\nsed s/^role/rol/ new/site/hosts.toml >wrong.toml; check hosts wrong.toml"
    ))
    .exits(1)
    .says("'rol' was unexpected");
}
