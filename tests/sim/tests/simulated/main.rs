//! Every modelled command, against simulated hosts.

mod fleets;
mod histories;
mod interruptions;
mod plans;
mod remedies;
mod resuming;
mod sequences;

const FIVE: [&str; 5] = ["cp1", "cp2", "cp3", "w1", "w2"];
const GOOD_SETTINGS: &str = "cluster.scheduler.args.v = '2'\nmerge.kubelet.maxPods = 50\nmerge.kube-proxy.iptables.masqueradeAll = true";
const IDLE_CONTROLLERS: &str = "cluster.controller-manager.args.controllers = 'none'";
