//! Each command's plan on fresh, sound and damaged fleets, and what an install leaves on hosts.

use std::fmt::Write;

use kbundle_sim::{Command, Command::*, File, Release::*, Simulation};

use crate::FIVE;

/// The plan, and how the real run then ends.
fn transcript(simulation: &Simulation, command: Command) -> String {
    let mut text = format!("$ {command:?}\n");
    for step in simulation.plan(command).steps {
        let (host, mark) = (
            step.host.as_deref().unwrap_or("cluster"),
            if step.disruptive { "!" } else { "" },
        );
        writeln!(
            text,
            "{} {host} {}{mark} needs {:?} after {:?}: {}",
            step.id, step.name, step.needs, step.after, step.title
        )
        .unwrap();
        let details = step
            .details
            .iter()
            .filter(|detail| !detail.starts_with("the cluster goes back to how it was at"));
        // A pod's number depends on the order in which the simulated controllers ran.
        let unnumbered = |detail: &String| match detail.starts_with("stop kube-system/") {
            true => detail.replace(|c: char| c.is_ascii_digit(), ""),
            false => detail.clone(),
        };
        for detail in details.map(unnumbered) {
            writeln!(text, "    {detail}").unwrap();
        }
    }
    format!("{text}{}\n\n", simulation.clone().run(command))
}

fn transcripts(simulation: &Simulation) -> String {
    let commands = [
        Apply(First),
        Apply(Patch),
        Stage(Minor),
        Status,
        Certs,
        Renew,
        Reboot,
        Kubeconfig,
        Support,
        Backup,
        Restore,
        Remove("cp3"),
        Remove("w1"),
        Reset,
    ];
    commands
        .map(|command| transcript(simulation, command))
        .concat()
}

fn sound() -> Simulation {
    let mut simulation = Simulation::installed(&["cp1", "cp2", "cp3", "w1"]);
    simulation.run(Backup).success();
    simulation
}

#[test]
fn on_blank_hosts() {
    let simulation = Simulation::of(&["cp1", "cp2", "cp3", "w1"]);
    insta::assert_snapshot!(
        [
            Apply(First),
            Stage(First),
            Adopt(First),
            Status,
            Renew,
            Backup,
            Remove("w1"),
            Reset
        ]
        .map(|it| transcript(&simulation, it))
        .concat()
    );
}

#[test]
fn on_a_sound_cluster() {
    insta::assert_snapshot!(transcripts(&sound()));
}

#[test]
fn with_a_control_plane_off() {
    let mut simulation = sound();
    simulation.world.host("cp3").power_off();
    insta::assert_snapshot!(transcripts(&simulation));
}

#[test]
fn with_wiped_hosts() {
    let mut simulation = sound();
    ["cp3", "w1"]
        .into_iter()
        .for_each(|name| simulation.world.host(name).wipe());
    insta::assert_snapshot!(transcripts(&simulation));
}

#[test]
fn after_the_loss_of_every_host() {
    let mut simulation = sound();
    for name in simulation.listed.clone() {
        simulation.world.wipe(name);
    }
    insta::assert_snapshot!(transcript(&simulation, Restore));
}

#[test]
fn on_a_damaged_cluster_that_others_built() {
    let mut simulation = Simulation::installed(&["cp1", "cp2", "cp3", "w1"]);
    simulation.world.disown();
    simulation.world.host("cp3").power_off();
    let with_a_host_off = transcript(&simulation, Adopt(First));
    simulation.world.wipe("w1");
    insta::assert_snapshot!(with_a_host_off + &transcript(&simulation, Adopt(First)));
}

#[test]
fn with_changed_settings() {
    let mut simulation = sound();
    simulation.settings = "cluster.api-server.args.v = '2'\nmerge.kubelet.maxPods = 50\nmerge.kube-proxy.iptables.masqueradeAll = true".into();
    insta::assert_snapshot!(transcript(&simulation, Apply(First)));
}

#[test]
fn with_expired_certificates() {
    let mut simulation = sound();
    simulation.world.expire_certificates();
    insta::assert_snapshot!(
        [Apply(First), Certs, Renew]
            .map(|it| transcript(&simulation, it))
            .concat()
    );
}

#[test]
fn on_a_cluster_that_others_built() {
    let mut simulation = Simulation::installed(&["cp1", "cp2", "cp3", "w1"]);
    simulation.world.disown();
    let mut text = [Adopt(Patch), Adopt(First)]
        .map(|it| transcript(&simulation, it))
        .concat();
    simulation.run(Adopt(First)).success();
    text += &[Adopt(First), Apply(First)]
        .map(|it| transcript(&simulation, it))
        .concat();
    insta::assert_snapshot!(text);
}

#[test]
fn with_an_add_on() {
    let mut simulation = Simulation::of(&["cp1", "w1"]);
    simulation.has_addon = true;
    let installation = transcript(&simulation, Apply(First));
    simulation.run(Apply(First)).success();
    insta::assert_snapshot!(installation + &transcript(&simulation, Apply(Patch)));
}

/// Hosts keep digests of these. With other bytes or another order of keys, the next `apply` would restart every service.
#[test]
fn files_and_digests_on_hosts() {
    let mut simulation = Simulation::installed(&FIVE);
    let mut text = String::new();
    for name in ["cp2", "w1"] {
        let host = simulation.world.host(name);
        let parts = host
            .receipt
            .parts
            .iter()
            .map(|(kind, digest)| (kind.to_string(), *digest));
        for (name, digest) in parts.chain(host.receipt.settings.clone()) {
            writeln!(text, "{}: {name} {digest}", host.name).unwrap();
        }
        for path in host
            .receipt
            .paths
            .keys()
            .filter(|path| !path.starts_with("/etc/kubernetes/encryption"))
        {
            match &host.files[path.as_os_str()] {
                File::Text(content) => writeln!(text, "== {}\n{content}", path.display()),
                other => writeln!(text, "== {}: {other:?}", path.display()),
            }
            .unwrap();
        }
    }
    insta::assert_snapshot!(text);
}
