//! Deltas that patch what the hosts hold.

use std::fs;

use kbundle_bundles::Bundle;
use kbundle_tests::{Host, Lab, Run, bench::rebuilt_image};

const BLOBS: &str = "/var/lib/kbundle/store-v1/blobs";

#[test]
#[ignore = "needs root and the lab: run tests/run"]
fn a_patch_reaches_hosts_whose_base_is_sound_damaged_or_absent() {
    let lab = Lab::new();
    fs::create_dir(lab.path("app")).unwrap();
    fs::copy("/bin/bash", lab.path("app/program")).unwrap();
    rebuilt_image(&lab, &lab.path("app"));
    let patched = Bundle::open(&lab.path("delta.kb")).unwrap().patched();
    let [(new, old)] = Vec::from_iter(patched)[..] else {
        panic!("there is not one patch");
    };
    let [new, old] = [new, old].map(|it| it.digest.hex());
    let stage = |line: &str| {
        let mut words = line.split(' ');
        let bundle = lab.path(words.next().unwrap());
        lab.stage_command(&bundle, &Vec::from_iter(words)).run()
    };
    let has = |host: &Host, name: &str| {
        host.try_sh(&format!(
            "echo '{name}  {BLOBS}/{name}' | sha256sum --check"
        ))
        .succeeded()
    };

    let hosts = lab.boot_bare(3, 1);
    let [h1, h2, h3] = &hosts[..] else {
        unreachable!()
    };
    lab.list(&hosts[..1], 1);
    stage("base.kb").success();
    h1.sh(&format!(
        "cp {BLOBS}/{old} /root; printf rot | dd of={BLOBS}/{old} bs=1 seek=500000 conv=notrunc"
    ));
    stage("delta.kb").exits(1).says("was damaged on this host");
    stage("delta.kb").exits(3).says("kbundle merge");
    h1.sh(&format!("test ! -e {BLOBS}/{new}; mv /root/{old} {BLOBS}"));

    // Nobody has the new layer yet, so the blank host needs the old one.
    lab.list(&hosts[..2], 1);
    stage("delta.kb --relay").success();
    assert!(has(h1, &new) && has(h2, &new) && has(h2, &old));
    h2.sh(&format!("grep -q {old} {BLOBS}/../bundles/*.share.json"));

    h3.sh("test ! -e /var/lib/kbundle");
    for host in [h1, h2] {
        host.sh(&format!("rm {BLOBS}/{old}"));
    }
    lab.list(&hosts, 1);
    stage("delta.kb").success();
    assert!(has(h3, &new));
    stage("delta.kb").success().says("Nothing to do");
}
