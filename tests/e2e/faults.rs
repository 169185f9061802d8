//! Interrupts every kind of step with every kind of fault. The next `apply` must carry on unaided.

use std::{
    collections::BTreeSet,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    thread,
    time::{Duration, Instant},
};

use kbundle_tests::{Host, Lab, Run, Stepped, kill_during, prove_cluster, retry, wait_until};
use serde_json::Value;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fault {
    Kill,
    CtrlC,
    Cut,
    PowerCycle,
    DiskFull,
}

/// These take about so many milliseconds, so each is interrupted a second time, at a seeded moment inside.
const LONG: [(&str, u64); 7] = [
    ("deliver", 2000),
    ("import", 3000),
    ("init", 8000),
    ("prepare-control-plane", 1000),
    ("join-etcd", 4000),
    ("join-control-plane", 4000),
    ("join-worker", 2000),
];

pub fn seeded(key: impl Hash, bound: u64) -> u64 {
    let seed = std::env::var("KBUNDLE_FAULT_SEED").unwrap_or_default();
    BuildHasherDefault::<DefaultHasher>::default().hash_one((seed, key)) % bound
}

struct Sweep<'a> {
    lab: &'a Lab,
    /// The first is the first control plane, which takes the faults of the steps that have no host.
    hosts: [&'a Host; 3],
    /// The fault for a kind of step, or none to leave it out.
    choose: &'a dyn Fn(&str) -> Option<Fault>,
    small_disks: &'a [&'a str],
    planned: BTreeSet<String>,
    listed: BTreeSet<String>,
    landed: Vec<String>,
    /// Those of them that stopped nothing, and so prove nothing.
    idle: Vec<String>,
}

impl Sweep<'_> {
    /// Applies until a run gets through, interrupting each of `kinds` on the way.
    fn apply(&mut self, limit: &str, kinds: &[&'static str]) {
        self.listed
            .extend(kinds.iter().map(|&kind| kind.to_owned()));
        let mut pending: Vec<_> = kinds
            .iter()
            .copied()
            .filter(|kind| (self.choose)(kind).is_some())
            .collect();
        let mut again = None;
        loop {
            let mut run = Stepped::start(
                self.lab.apply_command(&["--json", "--limit", limit]),
                pending.clone(),
            );
            let target = next_target(&run, &pending, again.take());
            self.planned
                .extend(run.steps().iter().map(|(step, _)| name(step).to_owned()));
            let Some(step) = target else {
                let (status, errors) = run.wait();
                assert_eq!(status, Some(0), "after {:?}:\n{errors}", self.landed.last());
                return assert_eq!(pending, [""; 0], "these steps never ran");
            };
            if pending.contains(&name(&step)) {
                pending.retain(|kind| *kind != name(&step));
                again = LONG.into_iter().find(|(kind, _)| *kind == name(&step));
            }
            self.inject(&mut run, &step);
        }
    }

    fn inject(&mut self, run: &mut Stepped, step: &Value) {
        let host = self
            .hosts
            .into_iter()
            .find(|host| step["host"] == host.name)
            .unwrap_or(self.hosts[0]);
        let fault = match (self.choose)(name(step)).unwrap() {
            // A disk that can fill does not survive a power cycle.
            Fault::PowerCycle if self.small_disks.contains(&&*host.name) => Fault::DiskFull,
            fault => fault,
        };
        let what = format!("{fault:?} in {} on {}", name(step), host.name);
        let is_running = |run: &Stepped| run.steps().contains(&(step.clone(), false));
        assert!(is_running(run), "{what} came too late");
        let reject = "INPUT -p tcp --dport 22 -j REJECT --reject-with tcp-reset";
        match fault {
            Fault::Kill => run.signal(libc::SIGKILL),
            Fault::CtrlC => run.signal(libc::SIGINT),
            Fault::Cut => drop(host.sh(&format!("iptables -I {reject}"))),
            Fault::PowerCycle => {
                host.power_off();
                host.power_on();
            }
            Fault::DiskFull => {
                host.fill_disk();
                run.thaw();
                // A step that writes nothing gets through, and one that waits on a starved etcd would wait long.
                let began = Instant::now();
                wait_until("the step to end", 60, || {
                    !is_running(run) || began.elapsed() > Duration::from_secs(8)
                });
                run.signal(libc::SIGKILL);
            }
        }
        let (status, errors) = run.wait();
        match fault {
            Fault::Kill => assert_eq!(status, None, "{what}"),
            Fault::CtrlC => assert!(
                status == Some(1) && errors.contains("interrupted"),
                "{what}:\n{errors}"
            ),
            // A run whose last request had been answered loses nothing with its connection.
            Fault::Cut | Fault::PowerCycle => assert!(
                status == Some(0) || errors.contains("connection to the host was lost"),
                "{what}:\n{errors}"
            ),
            Fault::DiskFull => drop(host.sh("rm /var/filler")),
        }
        if fault == Fault::Cut {
            host.sh(&format!("iptables -D {reject}"));
        }
        self.await_no_survivors();
        eprintln!("{what}: ended with {status:?}");
        // Not every step writes or has more to say, and other programs may free some of the disk.
        let took_effect = match fault {
            Fault::DiskFull => run.has_failed(step),
            _ => status != Some(0),
        };
        if !took_effect {
            self.idle.push(what.clone());
        }
        self.landed.push(what);
    }

    fn await_no_survivors(&self) {
        let is_ours =
            |line: &String| line.contains(" serve kbundle-") || line.contains("bin/kubeadm");
        wait_until("the run's agents to end", 60, || {
            !self
                .hosts
                .iter()
                .any(|host| host.command_lines().iter().any(is_ours))
        });
        wait_until("the run's ssh to end", 60, || {
            !self
                .lab
                .command("ss")
                .args(["-Htnp"])
                .run()
                .text()
                .contains("\"ssh\"")
        });
    }
}

fn name(step: &Value) -> &str {
    step["name"].as_str().unwrap()
}

/// Waits until the run is frozen inside a step, and gives that step. `None` if the run ended first.
fn next_target(run: &Stepped, pending: &[&str], mut again: Option<(&str, u64)>) -> Option<Value> {
    let mut deadline = None;
    loop {
        let has_ended = run.has_ended();
        if let Some((step, _)) = run
            .steps()
            .into_iter()
            .find(|(step, _)| pending.contains(&name(step)))
        {
            run.freeze();
            return Some(step);
        } else if has_ended {
            return None;
        }
        let running = |kind: &str| {
            run.steps()
                .into_iter()
                .find(|(step, ended)| name(step) == kind && !ended)
                .map(|(step, _)| step)
        };
        if let Some((kind, length)) = again.filter(|&(kind, _)| running(kind).is_some())
            && *deadline.get_or_insert(Instant::now() + Duration::from_millis(seeded(kind, length)))
                < Instant::now()
        {
            run.freeze();
            match running(kind) {
                Some(step) => return Some(step),
                None if run
                    .steps()
                    .iter()
                    .any(|(step, _)| pending.contains(&name(step))) => {}
                None => run.thaw(),
            }
            again = None;
        }
        thread::sleep(Duration::from_millis(10));
    }
}

/// Grows one cluster a host at a time, so that each kind of step is met on the smallest cluster that has it.
fn sweep(choose: &dyn Fn(&str) -> Option<Fault>, small_disks: &[&str]) {
    let lab = Lab::new();
    let [cp1, cp2, w1] = lab.boot_all(["cp1", "cp2", "w1"]);
    let hosts = [&cp1, &cp2, &w1];
    hosts
        .iter()
        .filter(|host| small_disks.contains(&&*host.name))
        .for_each(|host| host.shrink_disk(3000));
    let mut inventory = lab.inventory();
    inventory
        .control_plane(&cp1)
        .control_plane(&cp2)
        .worker(&w1);
    inventory.set("cluster.schedule-on-control-planes = true\ncluster.api-server.files = [{ from = 'id_ed25519.pub', to = '/etc/mounted' }]");
    // By default a kubelet turns pods away for five minutes after its disk was full.
    inventory
        .set("merge.kubelet.evictionPressureTransitionPeriod = '1s'")
        .write();
    let mut sweep = Sweep {
        lab: &lab,
        hosts,
        choose,
        small_disks,
        planned: BTreeSet::new(),
        listed: BTreeSet::new(),
        landed: Vec::new(),
        idle: Vec::new(),
    };

    let on_every_host = [
        "deliver",
        "install",
        "system",
        "mounts",
        "containerd",
        "import",
        "image-restore",
        "registry",
        "kubelet",
        "mounted-files",
        "api-name",
    ];
    sweep.apply(
        "cp1",
        &[
            &on_every_host[..],
            &["prepare-init", "init", "safeguards", "maintenance", "probe"],
        ]
        .concat(),
    );
    sweep.apply(
        "cp1,w1",
        &["vip", "join-worker", "pod-network", "mark", "pod-routes"],
    );
    w1.sh("kubeadm reset --force");
    sweep.apply("cp1,w1", &["forget", "revoke"]);
    // After any earlier fault, the node may be ready by the next run.
    w1.sh("kubeadm reset --force");
    sweep.apply("cp1,w1", &["await-ready"]);
    w1.sh("systemctl stop kubelet");
    sweep.apply("cp1,w1", &["await-kubelet"]);
    for kind in ["corefile", "await-dns"] {
        lab.write(
            "Corefile",
            format!("# {kind}\n{}", include_str!("../fixtures/Corefile")),
        );
        sweep.apply("cp1,w1", &[kind]);
    }
    sweep.apply(
        "cp1,cp2,w1",
        &[
            "issue-token",
            "upload-certs",
            "prepare-control-plane",
            "join-etcd",
            "join-control-plane",
            "root-kubeconfig",
        ],
    );

    assert_eq!(
        sweep.planned, sweep.listed,
        "every kind of step must be in the sweep"
    );
    prove_cluster(&cp2, &["cp1", "cp2", "w1"]);
    assert_eq!(
        (etcd_members(&cp1).unwrap(), &*cp1.join_credentials()),
        ((2, 0), "")
    );
    lab.apply(&[]).success().says("Nothing to do");
    let survived = sweep.landed.len() - sweep.idle.len();
    eprintln!(
        "{survived} faults took effect and were survived. These took none: {:#?}",
        sweep.idle
    );
    assert!(survived > 0, "no fault took effect");
    let must_write = |what: &&String| what.starts_with("DiskFull in deliver");
    let count = |faults: &[String]| faults.iter().filter(must_write).count();
    assert!(
        count(&sweep.idle) < count(&sweep.landed).max(1),
        "the disk did not fill"
    );
}

/// The voters and the learners, as this control plane's own etcd has them.
fn etcd_members(control_plane: &Host) -> Result<(usize, usize), String> {
    let ask = "cd /etc/kubernetes/pki/etcd; curl -sSf -m 3 --cacert ca.crt --cert server.crt --key server.key -d '{}' https://127.0.0.1:2379/v3/cluster/member/list";
    let list = control_plane.try_sh(ask).result()?;
    let learners = list.matches("isLearner").count();
    Ok((list.matches("peerURLs").count() - learners, learners))
}

#[test]
#[ignore = "needs root and the lab: run tests/run"]
fn a_seeded_sample() {
    let faults = [Fault::Kill, Fault::CtrlC, Fault::Cut, Fault::PowerCycle];
    let choose = |kind: &str| faults.get(seeded(("fault", kind), 12) as usize).copied();
    sweep(&choose, &["w1"]);
}

mod sweep {
    use super::*;

    /// Resetting the second member here would lose the cluster for good.
    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn from_one_etcd_member_to_two() {
        let lab = Lab::new();
        let [cp1, cp2, cp3] = lab.boot_all(["cp1", "cp2", "cp3"]);
        lab.inventory()
            .control_plane(&cp1)
            .control_plane(&cp2)
            .control_plane(&cp3)
            .write();
        lab.apply(&["--limit", "cp1"]).success();
        cp1.kubectl("create configmap precious");
        let kill_at = |exclude, members| {
            let run = lab
                .apply_command(&["--exclude", exclude, "--skip-check", "reachability"])
                .start();
            retry(&format!("etcd to have {members:?}"), 180, || {
                (etcd_members(&cp1) == Ok(members))
                    .then_some(())
                    .ok_or(run.printed())
            });
            drop(run.kill());
        };

        // cp2 cannot catch up, and is abandoned as a learner, which blocks any other.
        cp2.sh("iptables -A INPUT -p tcp --dport 2380 -j REJECT; iptables -A OUTPUT -p tcp --dport 2380 -j REJECT");
        kill_at("cp3", (1, 1));
        cp2.power_off();

        // cp3 gets its vote and cannot register. Then it loses power, and the cluster its quorum.
        cp3.sh("iptables -A INPUT -i lo -p tcp --dport 6443 -j REJECT");
        kill_at("cp2", (2, 0));
        assert_eq!(cp1.kubectl("get nodes --output name"), "node/cp1");
        cp3.power_off();
        assert!(
            !cp1.try_kubectl("--request-timeout 3s create configmap lost")
                .succeeded()
        );

        [&cp2, &cp3].iter().for_each(|host| host.power_on());
        lab.apply(&[]).success();
        assert_eq!(etcd_members(&cp2), Ok((3, 0)));
        cp2.kubectl("get configmap precious");
        prove_cluster(&cp3, &["cp1", "cp2", "cp3"]);

        // A control plane that was wiped while its member stayed. `kubeadm reset` would remove the member, if it could.
        cp1.sh("systemctl stop kubelet; pkill -9 'etcd|kube-'; rm -r /etc/kubernetes /var/lib/etcd /var/lib/kubelet/{config.yaml,pki}");
        lab.apply(&[]).success().says("remove its old Node");
        assert_eq!(etcd_members(&cp1), Ok((3, 0)));
        prove_cluster(&cp1, &["cp1"]);
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_join_that_resumes_gets_the_settings_that_have_changed_since() {
        let lab = Lab::new();
        let [cp1, cp2] = lab.boot_all(["cp1", "cp2"]);
        let mut inventory = lab.inventory();
        inventory.control_plane(&cp1).control_plane(&cp2).write();
        kill_during(lab.apply_command(&["--json"]), "join-control-plane", 0.0);
        inventory
            .set(
                "cluster.cert-sans = ['api.example.com']\ncluster.api-server.args.event-ttl = '2h'",
            )
            .write();
        lab.apply(&["--yes"]).success();
        cp2.sh("pgrep -f 'event-tt[l]=2h'");
        cp2.sh("curl -sSf --cacert /etc/kubernetes/pki/ca.crt --connect-to ::127.0.0.1: https://api.example.com:6443/readyz");
        lab.apply(&[]).success().says("Nothing to do");
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn the_operator_is_killed() {
        sweep(&|_| Some(Fault::Kill), &[]);
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn ctrl_c() {
        sweep(&|_| Some(Fault::CtrlC), &[]);
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn the_connection_is_cut() {
        sweep(&|_| Some(Fault::Cut), &[]);
    }

    /// Neither end is told, so each must notice the silence.
    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn the_connection_falls_silent() {
        let lab = Lab::new();
        let cp1 = lab.boot("cp1");
        lab.inventory().control_plane(&cp1).write();
        let mut run = Stepped::start(lab.apply_command(&["--json"]), vec!["install"]);
        next_target(&run, &["install"], None).unwrap();
        cp1.sh("iptables -I INPUT -p tcp --dport 22 -j DROP; iptables -I OUTPUT -p tcp --sport 22 -j DROP");
        let (status, errors) = run.wait();
        assert!(
            status == Some(1)
                && errors.contains("cp1: install: the connection to the host was lost"),
            "{errors}"
        );
        wait_until("the agent to let go", 30, || {
            cp1.try_sh("flock --nonblock /run/kbundle.lock true")
                .succeeded()
        });
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn the_host_is_power_cycled() {
        sweep(&|_| Some(Fault::PowerCycle), &[]);
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn the_disk_is_full() {
        sweep(&|_| Some(Fault::DiskFull), &["cp1", "cp2", "w1"]);
    }
}
