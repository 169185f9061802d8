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
