use super::*;
use crate::Manifest;

fn source(text: &str) -> Source {
    Source::from_bytes(Path::new("in"), text.as_bytes()).unwrap()
}

/// The inventory without its heading, and each reason with what it covers.
fn convert(name: &str) -> (Starter, String) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../tests/fixtures/imports")
        .join(name);
    let starter = Starter::converted(&Source::read(&path).unwrap()).unwrap();
    let left = starter
        .left
        .iter()
        .map(|(reason, what)| format!("{reason:?}: {}\n", Vec::from_iter(what.clone()).join(", ")));
    let mut text = format!(
        "{}\n{}",
        starter.inventory.split_once("\n\n").unwrap().1,
        String::from_iter(left)
    );
    let random = "[cluster]\nname = \"cluster-";
    if text.starts_with(random) {
        text.replace_range(random.len()..random.len() + 6, "XXXXXX");
    }
    (starter, text)
}

#[test]
fn the_blank_files_are_valid_with_their_comments_switched_on_too() {
    let switch_on = |text: &str| {
        let lines = text.lines().map(|line| {
            line.strip_prefix("# ")
                .filter(|it| it.contains(" = ") || it.starts_with('['))
                .unwrap_or(line)
        });
        Vec::from_iter(lines).join("\n")
    };
    for (starter, counts) in [
        (Starter::for_a_site(), [5, 5]),
        (Starter::for_this_machine(Platform::Arm64), [1, 2]),
    ] {
        let hosts = |text: &str| Inventory::parse(&source(text)).unwrap().hosts.len();
        assert_eq!(
            [
                hosts(&starter.inventory),
                hosts(&switch_on(&starter.inventory))
            ],
            counts
        );
        assert_eq!(
            Manifest::parse(source(&starter.manifest()))
                .unwrap()
                .platforms,
            starter.platforms
        );
        assert_eq!(
            Manifest::parse(source(&switch_on(&starter.manifest())))
                .unwrap()
                .addons
                .len(),
            1
        );
    }
}

#[test]
fn a_clusterfile() {
    let (starter, text) = convert("Clusterfile");
    assert_eq!(
        (&*starter.kubernetes, starter.platforms.len()),
        ("1.33.4", 2)
    );
    assert_eq!(
        text,
        r#"[cluster]
name = "cluster-XXXXXX"
api-server.args.audit-log-maxage = "7"
api-server.args.audit-log-maxbackup = "10"
api-server.args.audit-log-maxsize = "100"
api-server.args.audit-log-path = "/var/log/kubernetes/audit/audit.log"
api-server.args.audit-policy-file = "/etc/kubernetes/audit-policy/policy.yaml"
api-server.files = [{ from = "audit-policy.yaml", to = "/etc/kubernetes/audit-policy/policy.yaml" }]
cert-sans = ["api.example.com"]
pod-cidr = "100.64.0.0/17"

[ssh]
key = "~/.ssh/site key"

[[host]]
address = "10.5.0.[11-12]"
role = "control-plane"
ssh.port = 22
ssh.user = "root"

[[host]]
address = "10.5.0.14"
role = "control-plane"
ssh.port = 22
ssh.user = "root"

[[host]]
address = "10.5.0.[31-40]"
role = "worker"
ssh.port = 2222
ssh.user = "ops"

Important: the former audit policy: audit-policy.yaml logs only metadata
Addon: labring/cilium:v1.16.2
Secret: spec.ssh.passwd
Value: ClusterConfiguration.networking.serviceSubnet
Unknown: spec.env, the Config document
"#
    );
}

#[test]
fn kubekeys_configuration() {
    let (starter, text) = convert("kubekey.yaml");
    assert_eq!(
        (&*starter.kubernetes, starter.platforms.len()),
        (KUBERNETES, 2)
    );
    assert_eq!(
        text,
        r#"[cluster]
name = "cluster-XXXXXX"
cert-sans = ["lb.plant.example"]
endpoint = "10.6.0.5:8443"
kube-proxy = "ipvs"
pod-cidr = "10.233.64.0/18"
schedule-on-control-planes = true
service-cidr = "10.233.0.0/18"

[ssh]
user = "ops"

[[host]]
name = "m1"
address = "10.5.0.11"
node-ip = "10.6.0.11"
role = "control-plane"

[[host]]
name = "w[09-10]"
address = "10.5.0.[29-30]"
role = "worker"
ssh.key = "~/.ssh/site"

[[host]]
name = "edge"
address = "10.5.0.50"
role = "worker"
labels = { rack = "7" }
ssh.port = 2222

Version: spec.kubernetes.version
NoRole: harbor
Addon: calico
Secret: spec.hosts.password
Unknown: spec.kubernetes.autoRenewCerts, spec.roleGroups.registry
"#
    );
}

#[test]
fn kubekey_4s_inventory() {
    assert_eq!(
        convert("kubekey-4.yaml").1,
        r#"[cluster]
name = "cluster-XXXXXX"

[[host]]
local = true
role = "control-plane"

[[host]]
name = "w1"
address = "10.5.0.21"
node-ip = "10.6.0.21"
role = "worker"
ssh.user = "ops"

Important: KubeKey's Config: to have it read, put it beside the inventory as config.yaml
Version: none was found
Secret: connector.password
"#
    );
}

#[test]
fn kubesprays_inventory_in_either_form_with_its_group_variables() {
    for name in ["inventory.ini", "hosts.yaml"] {
        let (starter, text) = convert(&format!("kubespray/{name}"));
        assert_eq!(starter.kubernetes, "1.32.3");
        assert_eq!(
            text,
            r#"[cluster]
name = "plant.local"
dns-domain = "plant.local"
kube-proxy = "nftables"

[ssh]
jump = "jump@203.0.113.9"

[group."gpu"]

[[host]]
name = "cp1"
address = "10.5.0.11"
node-ip = "10.6.0.11"
role = "control-plane"
ssh.user = "ops"

[[host]]
name = "gpu1"
address = "10.5.0.41"
role = "worker"
groups = ["gpu"]
labels = { accelerator = "yes" }
ssh.user = "gpu"
taints = ["dedicated=gpu:NoSchedule"]

[[host]]
name = "w[001-200].plant.example"
address = "w[001-200].plant.example"
role = "worker"
ssh.port = 2222
ssh.user = "ops"

NoRole: db1
Etcd: db1
Addon: cilium
Secret: ansible_become_pass
Value: kube_pods_subnet
Unknown: enable_nodelocaldns
"#,
            "{name}"
        );
    }
}

#[test]
fn text_stays_text() {
    let key = "/a\"\n[[host]]\naddress = 'evil' \u{1b}[2J";
    let quoted = yaml_serde::to_string(&yaml_serde::Mapping::from_iter([(
        "ansible_private_key_file".into(),
        key.into(),
    )]))
    .unwrap();
    let text = format!("kube_control_plane:\n  hosts:\n    a:\n      {quoted}");
    let starter = Starter::converted(&source(&text)).unwrap();
    let hosts = Inventory::parse(&source(&starter.inventory)).unwrap().hosts;
    assert_eq!(
        (hosts.len(), hosts[0].ssh.key.as_deref()),
        (1, Some(Path::new(key)))
    );
}

#[test]
fn what_cannot_be_converted_is_refused_with_the_cause_and_without_passwords() {
    for (text, cause) in [
        ("", "lists no hosts"),
        ("just words", "lists no hosts"),
        ("a: [", "not YAML"),
        (
            "kind: Cluster\nname: {{ .Values.name }} x",
            "render it first",
        ),
        ("[kube_node]\nw1", "names no control plane"),
        (
            "[kube_master]\ncp1 ansible_password='hunter2",
            "line 2: a quote",
        ),
        ("[kube_master]\ncp[9:1]", "rising range"),
        ("[kube_master]\ncp[1:4000000000]", "rising range"),
        (
            "[kube_master]\ncp1 ansible_host=-oProxyCommand=id",
            "not an IP address",
        ),
        (
            "[kube_master]\na ansible_host=x\nb ansible_host=x",
            "list each host once",
        ),
        (
            "[a:children]\nb\n[b:children]\na\n[a]\nw1",
            "names no control plane",
        ),
        (
            "apiVersion: kubekey.kubesphere.io/v1alpha2\nkind: Cluster\nspec: {roleGroups: {master: [m1]}}",
            "names m1",
        ),
    ] {
        let error = Starter::converted(&source(text)).err().unwrap().to_string();
        assert!(
            error.contains(cause) && !error.contains("hunter2"),
            "{text}\n{error}"
        );
    }
}

#[test]
fn kubesprays_implied_group_counts_and_what_is_unreadable_is_listed() {
    let text = "
kube_control_plane:
  hosts:
    cp1: {ansible_host: !vault abc, ansible_private_key_file: '-----BEGIN OPENSSH PRIVATE KEY-----'}
k8s_cluster: {vars: {kube_version: v1.33.4}}";
    let starter = Starter::converted(&source(text)).unwrap();
    assert_eq!(starter.kubernetes, "1.33.4");
    assert!(starter.left[&Reason::Value].contains("ansible_host"));
    assert!(starter.left.contains_key(&Reason::Secret) && !starter.inventory.contains("BEGIN"));
}

/// Converts the first of these files.
fn convert_files(files: &[(&str, &str)]) -> Starter {
    let directory = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = directory.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    Starter::converted(&Source::read(&directory.path().join(files[0].0)).unwrap()).unwrap()
}

#[test]
fn the_variable_files_are_those_that_ansible_reads() {
    let starter = convert_files(&[
        ("hosts.ini", "[kube_control_plane]\ncp1.example"),
        (
            "group_vars/all/vars",
            "kube_service_addresses: 10.9.0.0/16\nkube_version: 1.34.3",
        ),
        (
            "group_vars/all/net/pods.json",
            r#"{"kube_pods_subnet": "10.8.0.0/16"}"#,
        ),
        ("group_vars/all/vault", "$ANSIBLE_VAULT;1.1;AES256\n00"),
        ("group_vars/all/vars~", "backup: 1"),
        ("group_vars/all/.hidden.yml", "hidden: 1"),
        ("group_vars/all/notes.txt", "notes: 1"),
        ("group_vars/all/old.d/a.yml", "old: 1"),
        ("group_vars/all.yml", "shadowed: 1"),
        ("host_vars/cp1.example.json", r#"{"ansible_user": "ops"}"#),
    ]);
    for carried in ["10.9.0.0/16", "10.8.0.0/16", "\"ops\""] {
        assert!(starter.inventory.contains(carried), "{carried}");
    }
    let left = Vec::from_iter(starter.left.values().flatten());
    assert!(
        matches!(left[..], [vault] if vault.ends_with("group_vars/all/vault")),
        "{left:?}"
    );
}

#[test]
fn what_only_a_bastion_or_a_worker_has_is_listed() {
    let inventory = "
bastion ansible_host=gate ansible_private_key_file=/gate.key ansible_password=hunter2
[kube_control_plane]
cp1 ansible_become_user=root
[kube_node]
w1 kube_proxy_mode=ipvs kube_pods_subnet=10.8.0.0/16 ansible_become_user=admin
[all:vars]
kube_proxy_mode=nftables
kube_version=1.33.4
ansible_private_key_file=/nodes.key";
    let starter = convert_files(&[("hosts.ini", inventory)]);
    assert_eq!(
        Vec::from_iter(starter.left.values().flatten()),
        [
            "bastion.ansible_password",
            "kube_pods_subnet where it differs from cp1's",
            "kube_proxy_mode where it differs from cp1's",
            "ansible_become_user",
            "bastion.ansible_private_key_file",
        ]
    );
    assert!(starter.inventory.contains("kube-proxy = \"nftables\""));
}

#[test]
fn a_variable_is_carried_over_as_kubespray_means_it_or_is_listed() {
    let convert = |variables: &str| {
        let text = format!(
            "bastion: {{hosts: {{gate: }}}}\nkube_master: {{vars: {{kube_version: 1.34.3}}, hosts: {{cp1: {{{variables}}}}}}}"
        );
        Starter::converted(&source(&text)).unwrap()
    };
    for (variables, carried) in [
        ("", r#"jump = "gate""#),
        ("node_labels: {ingress: ''}", r#"ingress = """#),
        ("ansible_port: 22, ansible_ssh_port: 2222", "port = 2222"),
        (
            "cluster_name: prod, dns_domain: '{{ cluster_name }}'",
            r#"dns-domain = "prod""#,
        ),
    ] {
        let starter = convert(variables);
        assert!(starter.inventory.contains(carried), "{}", starter.inventory);
        assert_eq!(starter.left, Default::default(), "{variables}");
    }
    for (variables, listed, absent) in [
        (
            "cluster_name: prod, dns_domain: 'k8s.{{ cluster_name }}'",
            "dns_domain",
            "dns-domain",
        ),
        ("ip6: 'fd00::3'", "ip6", "fd00"),
        ("ansible_host: '{{ ip }}'", "ansible_host", "{{"),
        (
            "kube_network_plugin: !vault abc",
            "kube_network_plugin",
            "abc",
        ),
        (
            "loadbalancer_apiserver: {address: !vault abc}",
            "loadbalancer_apiserver.address",
            "endpoint",
        ),
        (
            "loadbalancer_apiserver: {address: lb, port: '{{ p }}'}",
            "loadbalancer_apiserver.port",
            "endpoint",
        ),
    ] {
        let starter = convert(variables);
        assert!(starter.left[&Reason::Value].contains(listed), "{variables}");
        assert!(!starter.inventory.contains(absent), "{}", starter.inventory);
    }
}

fn left(starter: &Starter) -> Vec<(Reason, &str)> {
    let each = starter.left.iter();
    Vec::from_iter(each.flat_map(|(&reason, all)| all.iter().map(move |it| (reason, &**it))))
}

#[test]
fn what_matters_is_carried_over_or_listed_first_and_what_was_off_comes_last() {
    let variables = "
kube_version: 1.34.3
kube_encrypt_secret_data: true
kube_encryption_resources: [secrets, configmaps]
kubernetes_audit: yes
audit_log_hostpath: /logs/
audit_log_maxage: 400
audit_policy_custom_rules: |
  - level: Request
    verbs: [delete]
apiserver_loadbalancer_domain_name: k8s.plant.example
etcd_data_dir: /fast/etcd
containerd_storage_dir: /big/containerd
kube_oidc_auth: true
kube_api_anonymous_auth: false
helm_enabled: false
metallb_enabled: true
ansible_become_method: sudo";
    let starter = convert_files(&[
        ("hosts.ini", "[kube_master]\ncp1"),
        ("group_vars/all.yml", variables),
    ]);
    assert_eq!(
        left(&starter),
        [
            (Reason::Important, "kube_api_anonymous_auth"),
            (Reason::Important, "kube_encryption_resources"),
            (Reason::Important, "kube_oidc_auth"),
            (Reason::Unknown, "metallb_enabled"),
            (Reason::Off, "helm_enabled"),
        ]
    );
    let directory = tempfile::tempdir().unwrap();
    for (name, text) in [("hosts.toml", starter.inventory)]
        .iter()
        .chain(&starter.files)
    {
        std::fs::write(directory.path().join(name), text).unwrap();
    }
    let Inventory { cluster, hosts, .. } =
        Inventory::read(&directory.path().join("hosts.toml")).unwrap();
    let settings = format!("{cluster:?} {:?}", hosts[0].dirs);
    for carried in [
        "/logs/kube-apiserver-audit.log",
        "400",
        "/fast/etcd",
        "/big/containerd",
    ] {
        assert!(settings.contains(carried), "{carried}: {settings}");
    }
    assert_eq!(cluster.api_name.unwrap().as_str(), "k8s.plant.example");
    let policy = crate::yaml::value(&cluster.api_server.files[0].text).unwrap();
    assert_eq!(
        policy["rules"],
        serde_json::json!([{"level": "Request", "verbs": ["delete"]}])
    );
}

#[test]
fn the_name_of_a_balancer_stays_valid_for_clients() {
    for (balancer, carried) in [
        (
            "{address: 10.0.0.5}",
            "cert-sans = [\"lb.example\"]\nendpoint = \"10.0.0.5:6443\"",
        ),
        ("{port: 8443}", "endpoint = \"lb.example:8443\""),
    ] {
        let text = format!(
            "kube_master: {{hosts: {{cp1: {{apiserver_loadbalancer_domain_name: lb.example, loadbalancer_apiserver: {balancer}}}}}}}"
        );
        let inventory = Starter::converted(&source(&text)).unwrap().inventory;
        assert!(inventory.contains(carried), "{inventory}");
    }
}

#[test]
fn kubekey_4s_version_is_in_the_file_beside_its_inventory() {
    let inventory = (
        "inventory.yaml",
        include_str!("../../../tests/fixtures/imports/kubekey-4.yaml"),
    );
    let config = "apiVersion: kubekey.kubesphere.io/v1\nkind: Config\nspec: {kubernetes: {kube_version: v1.33.4}}";
    for name in ["config.yaml", "config-v1.33.4.yaml"] {
        let starter = convert_files(&[inventory, ("config.yaml", "other: 1"), (name, config)]);
        assert_eq!(starter.kubernetes, "1.33.4");
        assert!(!starter.left.contains_key(&Reason::Version));
    }
    let starter = convert_files(&[
        inventory,
        ("config-a.yaml", config),
        ("config-b.yaml", config),
    ]);
    let reasons = Vec::from_iter(left(&starter).into_iter().map(|(reason, _)| reason));
    assert_eq!(
        reasons[..3],
        [Reason::Important, Reason::Important, Reason::Version]
    );
}

#[test]
fn flags_count_in_a_list_too_and_the_audit_log_stays_where_it_is_on_the_host() {
    let text = "
apiVersion: apps.sealos.io/v1beta1
kind: Cluster
spec: {image: [kubernetes:v1.34.3], hosts: [{ips: [10.0.0.1], roles: [master]}]}
---
kind: ClusterConfiguration
apiServer:
  extraArgs: [{name: audit-log-path, value: /var/log/audit.log}, {name: watch-cache, value: 'false'}]
  extraVolumes: [{hostPath: /data/audit, mountPath: /var/log}]
scheduler: {extraArgs: [v=2, tls-min-version=VersionTLS13]}";
    let starter = Starter::converted(&source(text)).unwrap();
    assert!(
        starter
            .inventory
            .contains(r#"audit-log-path = "/data/audit/audit.log""#)
    );
    let important = Vec::from_iter(&starter.left[&Reason::Important]);
    assert!(
        important[0].ends_with("watch-cache") && important[1].ends_with("tls-min-version"),
        "{important:?}"
    );
}
