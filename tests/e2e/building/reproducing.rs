use kbundle_tests::{BUSYBOX, Run, Upstream};

use super::{Desk, image};

#[test]
#[ignore = "needs root and the lab: run tests/run"]
fn another_machine_years_later_locks_and_builds_the_same_bytes() {
    let (desk, upstream) = (Desk::new(), Upstream::start());
    let build = "mv kbundle.lock first.lock; umask 077
        export XDG_CACHE_HOME=$PWD/cache TZ=Pacific/Kiritimati RAYON_NUM_THREADS=5
        export LD_PRELOAD=$TOOLS/libfaketime.so FAKETIME=+400d DONT_FAKE_MONOTONIC=1
        [ \"$(date +%Y)\" != \"$(LD_PRELOAD= date +%Y)\" ]
        kbundle build -o again.kb \"$@\"
        cmp kbundle.lock first.lock; cmp again.kb \"$STANDARD\"";
    desk.script(build)
        .args(upstream.mirror_flags())
        .run()
        .success();

    let inspected = desk.json("kbundle inspect again.kb --json");
    let (busybox, digests) = (
        image(&inspected, "docker.io/library/busybox"),
        upstream.digests(BUSYBOX),
    );
    assert_eq!(busybox["index"]["digest"], digests.index);
    assert_eq!(busybox["manifest"]["digest"], digests.manifest);
}

mod sweep {
    use super::*;

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn signed_parts_on_read_only_media_rebuild_the_bundle_without_a_network() {
        let desk = Desk::new();
        desk.sh(
            "mkdir media; kbundle build --locked --offline --split 20MB -o media/a.kb
            ssh-keygen -q -t ed25519 -N '' -f key; echo \"release $(cat key.pub)\" >signers
            kbundle sign media/a.kb.001 --key key
            ssh-keygen -Y verify -f signers -I release -n kbundle -s media/a.kb.sig <\"$STANDARD\"
            XDG_CACHE_HOME=$PWD/cache unshare --net --mount sh -ec 'mount --bind -o ro media media
                \"$KBUNDLE\" build --locked --from media/a.kb.001 --signers signers -o rebuilt.kb'
            cmp rebuilt.kb \"$STANDARD\"",
        )
        .success();

        desk.sh("printf damage | dd of=media/a.kb.002 bs=1 seek=1000 conv=notrunc; kbundle verify media/a.kb.001")
            .exits(3)
            .says("media/a.kb.002: damaged: pack ")
            .says("kubelet");
    }
}
