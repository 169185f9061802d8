//! Makes a lab host as awkward as real ones are.

use crate::Host;

impl Host {
    /// Gives `ops` a login that talks, meddles with the environment and may run nothing from the usual places.
    pub fn harden_login(&self) {
        self.write(
            "/etc/issue.net",
            "Authorised use only.\nPermission denied (to others).\n",
        );
        self.write(
            "/etc/ssh/sshd_config.d/00-hardened.conf",
            "Banner /etc/issue.net\nDisableForwarding yes\nMaxSessions 1\nMaxStartups 1\n",
        );
        let noise = "printf 'Welcome\\377 back'; echo 'stty: not a terminal' >&2; umask 077\n\
                     export LANG=de_DE.UTF-8 LC_ALL=tr_TR.UTF-8 PATH=/bin https_proxy=http://127.0.0.1:9 KUBECONFIG=/nowhere\n";
        self.write("/home/ops/.bashrc", noise);
        self.sh("echo 'Defaults use_pty, umask=0077, env_keep += \"https_proxy KUBECONFIG\"' >>/etc/sudoers.d/ops
                 for place in /tmp /var/tmp /dev/shm; do mount -t tmpfs -o noexec tmpfs $place; done
                 mount -o remount,bind,noexec /run
                 systemctl restart ssh");
    }

    /// Runs a service that does nothing, under the name of one that kbundle looks for.
    pub fn pretend_to_run(&self, unit: &str) {
        self.sh(&format!("systemd-run --quiet --unit {unit} --property ExecReload='touch /run/{unit}-reloaded' sleep infinity"));
    }

    /// Adds an interface on the lab's one segment, which to the host is a second network card.
    pub fn add_interface(&self, name: &str, address: &str) {
        crate::network::plug_another(self.ip, name, address);
    }
}
