//! What users see, word for word. `INSTA_UPDATE=always cargo test` takes a change in.

use crate::{
    starting::SAME_NAME,
    world::{KBUNDLE, World},
};

/// Each command, all that it printed, and its status if that is not 0.
fn transcript(world: &World, commands: &[&str]) -> String {
    let run = |command| {
        format!(
            "$ {command}\n{}\n",
            world
                .sh(&format!(
                    "unset KBUNDLE_MIRROR; {command} 2>&1 || echo \"[exit $?]\""
                ))
                .ok()
                .stdout
        )
    };
    commands.iter().map(run).collect()
}

#[test]
fn help() {
    insta::assert_snapshot!(transcript(
        &World::new(),
        &[
            "kbundle --help",
            "kbundle init --help",
            "kbundle build --help",
            "kbundle apply --help"
        ]
    ));
}

#[test]
fn init() {
    let world = World::new();
    world.write(
        "Clusterfile",
        include_str!("../../../../tests/fixtures/imports/Clusterfile"),
    );
    insta::assert_snapshot!(transcript(
        &world,
        &[
            "kbundle init site",
            &format!("{SAME_NAME} site/*"),
            "kbundle init site",
            "kbundle init old --from Clusterfile",
            "kbundle init x --from kbundle.toml"
        ],
    ));
}

#[test]
fn mistakes() {
    let world = World::new();
    let host = "[[host]]\naddress = '192.0.2.1'\nrole = 'master'\n";
    world.write("misspelt.toml", format!("{host}node_ip = '10.1.0.1'\n"));
    world.write("twice.toml", host.repeat(2));
    world.write("even.toml", host.replace("2.1", "2.[1-2]"));
    world.write(
        "check.toml",
        format!("{host}skip-checks = ['machine_id']\n"),
    );
    world.edit("kbundle.toml", "\"1.34\"", "1.30");
    insta::assert_snapshot!(transcript(
        &world,
        &[
            "kbundle build",
            "kbundle apply a.kb --hosts misspelt.toml",
            "kbundle apply a.kb --hosts twice.toml",
            "kbundle apply a.kb --hosts even.toml",
            "kbundle apply a.kb --hosts check.toml",
            "kbundle apply a.kb --skip-check clok",
            "kbundle aply",
        ],
    ));
}

#[test]
fn building() {
    let world = World::new();
    world.run("build").ok();
    world.manifest("", "");
    world.run("lock").ok();
    insta::assert_snapshot!(transcript(
        &world,
        &[
            "kbundle build --locked --offline -o edge-2.kb",
            "kbundle inspect edge-1.kb",
            "kbundle verify edge-1.kb",
            "kbundle diff edge-1.kb kbundle.lock",
        ],
    ));
}

#[test]
fn on_a_terminal_warnings_wrap_and_have_colour_unless_it_is_refused() {
    let world = World::new();
    let lock = |environment: &str| {
        let command = format!("stty cols 60 rows 24; TERM=xterm {environment} {KBUNDLE} lock");
        let script = format!("rm -f kbundle.lock; script -qec '{command}' /dev/null");
        world.sh(&script).ok().stdout.clone()
    };
    assert!(lock("").contains("\x1b[33m"));
    let plain = lock("NO_COLOR=1");
    assert!(!plain.contains("\x1b[33m") && !plain.contains("\x1b[1m"));
    assert!(plain.contains("word alone:\r\n    cni-plugins"), "{plain}");
}
