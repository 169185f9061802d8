//! Runs the manual's commands for the air gap, as they are printed.

use kbundle_tests::{Lab, Run, kbundle_bin};

/// The first block of commands on a page that has `kbundle WORD`.
pub fn block(page: &str, word: &str) -> String {
    let path = format!("{}/../docs/guides/{page}.md", env!("CARGO_MANIFEST_DIR"));
    block_in(&std::fs::read_to_string(path).unwrap(), word)
}

pub fn block_in(text: &str, word: &str) -> String {
    let blocks = text.split("```sh\n").skip(1);
    let mut blocks = blocks.map(|rest| rest.split("```").next().unwrap());
    let found = blocks.find(|block| block.contains(&format!("kbundle {word} ")));
    found.expect(word).to_owned()
}

/// A reader has a terminal, and answers its questions.
#[track_caller]
pub fn run_block(lab: &Lab, block: &str) {
    let kbundle =
        r#"kbundle() { case $1 in apply | certs | remove) set -- "$@" --yes ;; esac; "$0" "$@"; }"#;
    let mut shell = lab.command("sh");
    shell.args(["-ec", &format!("{kbundle}\n{block}")]);
    shell.arg(kbundle_bin()).run().success();
}

mod sweep {
    use std::os::unix::fs::symlink;

    use kbundle_tests::{
        KUBERNETES, Lab, Run, bundle_with, json_shape, kbundle_bin, prove_cluster, standard_bundle,
    };

    use super::block;

    /// Each block by its page and a word of it, in an order that suits one cluster.
    const BLOCKS: [(&str, &str); 10] = [
        ("delivery", "stage"),
        ("starting", "verify"),
        ("applying", "apply"),
        ("upgrading", "adopt"),
        ("health", "certs"),
        ("upgrading", "backup"),
        ("recovery", "remove"),
        ("recovery", "backup"),
        ("recovery", "reset"),
        ("recovery", "restore"),
    ];

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn the_commands_for_operating_work_in_their_order() {
        let second = |manifest: String| manifest.replace("\"1.0.0\"", "\"1.0.1\"");
        let second = bundle_with(KUBERNETES, second, &[]);
        let lab = Lab::new();
        let [first, other, worker] = lab.boot_all(["cp-0", "cp-1", "worker-3"]);
        let mut inventory = lab.inventory();
        inventory.control_plane(&first).control_plane(&other);
        inventory
            .worker(&worker)
            .set("cluster.name = 'edge'")
            .write();
        for name in ["edge.kb", "cluster.kb"] {
            symlink(standard_bundle(), lab.path(name)).unwrap();
        }
        symlink(second, lab.path("edge-2.kb")).unwrap();

        let plan = lab.kbundle(["apply", "edge.kb", "--dry-run"]).text();
        // What a step changes on a host depends on the machine's kernel.
        let steps = plan.lines().filter(|line| !line.starts_with("         "));
        let steps =
            steps.filter(|line| !line.starts_with("Digest: ") && !line.starts_with("To come: "));
        let steps = Vec::from_iter(steps.map(without_size));
        insta::assert_snapshot!("plan", steps.join("\n"));

        let mut shapes = shapes_of(&lab, "apply edge.kb --dry-run", &["plan"]);
        shapes += &shapes_of(&lab, "stage edge.kb --limit worker", &["step", "staged"]);
        shapes += &shapes_of(&lab, "kubeconfig", &["blocker", "error"]);

        for (page, word) in BLOCKS {
            super::run_block(&lab, &block(page, word));
            match word {
                "apply" => {
                    kbundle_tests::retry("both have backed up", 180, || {
                        let list = "ls /var/lib/kbundle/store-v1/backups/edge_*";
                        first.try_sh(list).result().and(other.try_sh(list).result())
                    });
                    // Either member may lead.
                    let status = without_numbers(&lab.run("status").text());
                    assert_eq!(status.matches(", leader").count(), 1, "{status}");
                    insta::assert_snapshot!(status.replace(", leader", ""));
                    shapes += &shapes_of_a_cluster(&lab);
                    insta::assert_snapshot!("json", shapes);
                    outputs_replace_only_what_is_spare(&lab);
                    a_dash_is_standard_output(&lab);
                }
                "remove" => inventory.remove(&other).remove(&worker).write(),
                _ => {}
            }
        }
        prove_cluster(&first, &["cp-0"]);
    }

    fn shapes_of(lab: &Lab, command: &str, kinds: &[&str]) -> String {
        let output = lab.run(&format!("{command} --json"));
        String::from_iter(kinds.iter().map(|kind| json_shape(&output.json(kind))))
    }

    fn shapes_of_a_cluster(lab: &Lab) -> String {
        let commands = [
            ("apply edge.kb", "applied"),
            ("status", "status"),
            ("certs", "certificates"),
            ("kubeconfig -o json.kubeconfig", "kubeconfig"),
            ("backup -o json.backup", "backup"),
            ("support", "support"),
        ];
        String::from_iter(commands.map(|(command, kind)| shapes_of(lab, command, &[kind])))
    }

    fn outputs_replace_only_what_is_spare(lab: &Lab) {
        lab.run("kubeconfig -o json.kubeconfig").success();
        lab.run("support").success();
        for command in ["backup -o json.backup", "kubeconfig -o hosts.toml"] {
            lab.run(command).exits(3).says("would be lost");
        }
    }

    fn a_dash_is_standard_output(lab: &Lab) {
        let script = r#"mkdir spool; export TMPDIR=$PWD/spool
            "$0" kubeconfig -o - >piped.kubeconfig; grep -q client-key-data piped.kubeconfig
            "$0" backup -o - >piped.backup
            test "$(stat -c %a piped.kubeconfig piped.backup | uniq)" = 600
            test ! -e ./-; test -z "$(ls -A spool)""#;
        let mut shell = lab.command("sh");
        let ran = shell.args(["-ec", script]).arg(kbundle_bin()).run();
        ran.success()
            .says("Wrote standard output: the keys of edge");
        // The whole file is checked before the name is.
        lab.run("restore piped.backup --confirm other")
            .exits(3)
            .says("this is the cluster edge");
    }

    /// The lab's programs grow with their distribution's updates.
    fn without_size(line: &str) -> String {
        match line.split_once(" packs (").zip(line.split_once(" MB)")) {
            Some(((before, _), (_, after))) => format!("{before} packs{after}"),
            None => line.to_owned(),
        }
    }

    /// Words with digits hold versions, times and digests, whose widths move the columns too.
    fn without_numbers(text: &str) -> String {
        let word = |word| match str::contains(word, char::is_numeric) {
            true => "#",
            false => word,
        };
        let line = |line| Vec::from_iter(str::split_whitespace(line).map(word)).join(" ");
        // This one names the machine that runs the test.
        let lines = text.lines().filter(|line| !line.starts_with("  by "));
        Vec::from_iter(lines.map(line)).join("\n")
    }
}
