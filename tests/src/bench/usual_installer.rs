//! An emulation of the usual installer: one tar.gz to every host, then kubeadm's own commands over SSH.

use std::{fs, path::PathBuf, thread, time::Instant};

use super::project::Project;
use crate::{
    Host, Lab, Run, Upstream,
    lab::COREFILE,
    plain_kubeadm::{INIT, INSTALL, kubeadm_config},
    retry,
};

pub const SSH_OPTIONS: [&str; 4] = [
    "-i",
    "id_ed25519",
    "-oUserKnownHostsFile=known_hosts",
    "-oBatchMode=yes",
];

pub struct UsualInstaller<'a> {
    lab: &'a Lab,
    hosts: &'a [Host],
    package: PathBuf,
    pause: String,
}

impl<'a> UsualInstaller<'a> {
    /// Makes the package, which is not part of the time that an installation takes.
    pub fn pack(lab: &'a Lab, project: &Project, upstream: &Upstream, hosts: &'a [Host]) -> Self {
        project.download();
        for (name, content) in [
            ("kubeadm.yaml", &*kubeadm_config(&hosts[0], upstream)),
            ("Corefile", COREFILE),
            ("install.sh", INSTALL),
            ("init.sh", INIT),
        ] {
            fs::write(project.path("downloads").join(name), content).unwrap();
        }
        project
            .sh("tar -C downloads -c . | pigz -6 >package.tar.gz")
            .run()
            .success();
        let pause = project
            .images()
            .into_iter()
            .find(|it| it.contains("/pause:"));
        Self {
            lab,
            hosts,
            package: project.path("package.tar.gz"),
            pause: pause.unwrap(),
        }
    }

    /// The first hosts become the control planes.
    pub fn install(&self, control_planes: usize) {
        let started = Instant::now();
        let reached = |what: &str| println!("{:7.1}  {what}", started.elapsed().as_secs_f64());
        together(self.hosts, |host| self.prepare(host));
        reached("the baseline has prepared all hosts");

        let first = &self.hosts[0];
        let said = self.ssh(
            first,
            "cd package; bash -euo pipefail init.sh --upload-certs",
        );
        let mut key = said
            .lines()
            .skip_while(|line| !line.contains("Using certificate key"));
        let key = key.nth(1).expect("kubeadm printed no certificate key");
        let join = self.ssh(first, "kubeadm token create --print-join-command");
        let join = format!("{join} --ignore-preflight-errors SystemVerification");
        reached("kubeadm init has ended");

        for host in &self.hosts[1..control_planes] {
            let role = format!(
                "--control-plane --certificate-key {key} --apiserver-advertise-address {}",
                host.ip
            );
            self.ssh(host, &format!("{join} {role}"));
        }
        reached("the control planes have joined");
        together(&self.hosts[control_planes..], |host| {
            drop(self.ssh(host, &join))
        });
        reached("the workers have joined");
    }

    /// kubeadm's documented procedure, a node at a time, once all have the package.
    pub fn upgrade(&self, version: &str) {
        together(self.hosts, |host| {
            self.copy_to(host);
            let unpack = "rm -r package; mkdir package; cd package; tar -xzf ../package.tar.gz";
            self.ssh(
                host,
                &format!("{unpack}; tar -C images -c . | ctr --namespace k8s.io images import -"),
            );
        });
        let (started, first) = (Instant::now(), &self.hosts[0]);
        // The procedure's operator would repeat a command that met a restarting API server.
        let kubectl = |line: &str| {
            retry(line, 300, || first.try_kubectl(line).result());
        };
        for host in self.hosts {
            let (name, upgrade) = match host.ip == first.ip {
                true => (&host.name, format!("apply v{version} --yes")),
                false => (&host.name, "node".to_owned()),
            };
            let ignored = "--ignore-preflight-errors CreateJob,SystemVerification,CoreDNSUnsupportedPlugins,CoreDNSMigration";
            self.ssh(
                host,
                &format!(
                    "install -t /usr/bin package/kubeadm; kubeadm upgrade {upgrade} {ignored}"
                ),
            );
            kubectl(&format!("drain {name} --ignore-daemonsets"));
            self.ssh(host, "install -t /usr/bin package/kubelet package/kubectl; systemctl daemon-reload; systemctl restart kubelet");
            kubectl(&format!(
                "wait node {name} --for 'jsonpath={{.status.nodeInfo.kubeletVersion}}=v{version}'"
            ));
            kubectl(&format!("wait node {name} --for condition=Ready"));
            kubectl("wait pods -n kube-system -l tier=control-plane --for condition=Ready");
            kubectl(&format!("uncordon {name}"));
            println!(
                "{:7.1}  the baseline has upgraded {name}",
                started.elapsed().as_secs_f64()
            );
        }
    }

    fn copy_to(&self, host: &Host) {
        let mut copy = self.lab.command("scp");
        copy.args(SSH_OPTIONS)
            .arg(&self.package)
            .arg(format!("root@{}:", host.ip));
        copy.run().success();
    }

    fn prepare(&self, host: &Host) {
        self.copy_to(host);
        let mut script = format!(
            "mkdir package; cd package; tar -xzf ../package.tar.gz
             install -t /usr/bin kubeadm kubelet kubectl
             echo KUBELET_EXTRA_ARGS=--node-ip={} >/etc/default/kubelet
             export sandbox_image={}\n",
            host.ip, self.pause,
        );
        for (number, other) in self.hosts.iter().enumerate() {
            script += &match other.ip == host.ip {
                true => format!("export pod_subnet=10.200.{number}.0/24\n"),
                false => format!("ip route add 10.200.{number}.0/24 via {}\n", other.ip),
            };
        }
        self.ssh(host, &format!("{script}bash -euo pipefail install.sh"));
    }

    fn ssh(&self, host: &Host, script: &str) -> String {
        let mut ssh = self.lab.command("ssh");
        ssh.args(SSH_OPTIONS).arg(format!("root@{}", host.ip));
        ssh.arg(format!("set -e; {script}")).run().text()
    }
}

fn together(hosts: &[Host], work: impl Fn(&Host) + Sync) {
    thread::scope(|scope| {
        for host in hosts {
            scope.spawn(|| work(host));
        }
    });
}
