//! Signatures, with real keys and a real agent.

use crate::world::World;

const MANUAL: &str = include_str!("../../../../docs/guides/building.md");

fn signed_world() -> World {
    let world = World::new();
    world
        .sh(
            "ssh-keygen -q -t ed25519 -N '' -f key; ssh-keygen -q -t ecdsa -N '' -f other
             echo \"release@example.com namespaces=\\\"kbundle\\\" $(cat key.pub)\" >allowed_signers
             kbundle build -o edge.kb; kbundle sign edge.kb --key key",
        )
        .ok();
    world
}

/// The command that the manual gives for the gate.
fn gate() -> &'static str {
    MANUAL
        .lines()
        .find(|line| line.starts_with("ssh-keygen -Y verify"))
        .unwrap()
}

#[test]
fn stock_ssh_keygen_and_kbundle_accept_each_others_signatures() {
    let world = signed_world();
    world
        .sh(gate())
        .ok()
        .says("Good \"kbundle\" signature for release@example.com");
    world
        .sh("rm edge.kb.sig; ssh-keygen -Y sign -n kbundle -f key edge.kb")
        .ok();
    let verified = world
        .run("verify edge.kb --signers allowed_signers --json")
        .ok()
        .json();
    assert_eq!(verified["signer"], "release@example.com");
    world
        .run("verify edge.kb")
        .ok()
        .says("Not checking the signature");
}

#[test]
fn an_agent_signs_for_a_public_key() {
    let world = signed_world();
    world
        .sh("rm edge.kb.sig; mv key private; kbundle sign edge.kb --key key.pub")
        .exits(1)
        .says("can't sign with this key");
    assert!(!world.path("edge.kb.sig").exists());
    world
        .sh("ssh-agent -a agent sh -ec 'ssh-add private; \"$0\" sign edge.kb --key key.pub' \"$0\"")
        .ok();
    world.sh(gate()).ok();
}

#[test]
fn one_signature_covers_the_whole_and_its_parts() {
    let world = signed_world();
    world.sh("rm edge.kb; kbundle build -o edge.kb --split 9kB; kbundle verify edge.kb.001 --signers allowed_signers").ok();
    world.sh("rm edge.kb.sig; kbundle sign edge.kb.001 --key key; cat edge.kb.[0-9][0-9][0-9] >edge.kb").ok();
    world.sh(gate()).ok();
}

#[test]
fn every_reader_refuses_what_is_unsigned_altered_or_anothers() {
    let world = signed_world();
    let push = format!("push edge.kb {}", world.server.url());
    let refused = |expected: &str| {
        for command in [
            "verify edge.kb",
            "inspect edge.kb",
            "sbom edge.kb",
            "diff edge.kb edge.kb",
            "build --from edge.kb",
            &push,
        ] {
            world
                .run(&format!("{command} --signers allowed_signers"))
                .exits(3)
                .says(expected);
        }
    };
    world.server.requests();
    world.flip("edge.kb", |length| length - 1024 - 512);
    refused("damaged");
    world.run("sign edge.kb --key key").exits(3).says("damaged");
    world.run("build -o edge.kb --level fast").ok();
    refused("altered or built again after signing");
    world.run("sign edge.kb --key other").ok();
    refused("not signed by anyone in allowed_signers");
    world
        .sh("rm edge.kb.sig; ssh-keygen -Y sign -n file -f key edge.kb")
        .ok();
    refused("edge.kb.sig does not hold for it");
    world.write("edge.kb.sig", "garbage");
    refused("not signed by anyone");
    world.sh("rm edge.kb.sig").ok();
    refused("not signed: edge.kb.sig is missing");
    world.write("edge.kb", world.read("kbundle.lock"));
    refused("not a bundle");
    assert!(world.server.requests().is_empty());
}

#[test]
fn the_manuals_pipeline_runs() {
    let (_, section) = MANUAL.split_once("## A release pipeline").unwrap();
    let pipeline = section
        .split("```")
        .nth(1)
        .unwrap()
        .trim_start_matches("sh");
    let world = signed_world();
    world.sh("mkdir previous; kbundle build --split 4GB -o previous/edge.kb; cp key release_key; cp key.pub release_key.pub").ok();
    world
        // The lab runs `kbundle test`, which needs real programs and a disk image.
        .sh(&pipeline.replace("kbundle test", ": "))
        .ok()
        .says("is signed by release@example.com");
    assert_eq!(world.read("release/changes.txt"), b"No differences\n");
}

#[test]
fn a_key_is_found_below_a_line_that_allows_it_only_for_git() {
    let listed = r#"echo "dev namespaces=\"git\" $(cat key.pub)" | cat - allowed_signers >both"#;
    let ran = signed_world().sh(&format!("{listed}; kbundle verify edge.kb --signers both"));
    ran.ok().says("release@example.com");
}
