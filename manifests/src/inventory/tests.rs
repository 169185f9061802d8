use super::*;

const CONTROL_PLANE: &str = "[[host]]\naddress = '10.0.0.1'\nrole = 'control-plane'\n";

fn read(text: &str) -> Result<Inventory, String> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("hosts.toml");
    std::fs::write(&path, text).unwrap();
    Inventory::read(&path).map_err(|error| error.to_string())
}

#[test]
fn a_host_wins_over_its_groups_and_they_over_the_defaults() {
    let text = format!(
        "ssh = {{ user = 'root', port = 22 }}
         defaults.labels = {{ a = 'default', b = 'default', c = 'default', d = 'default' }}
         group.control-plane.labels = {{ b = 'role', c = 'role', d = 'role' }}
         [group.gpu]
         labels = {{ c = 'group', d = 'group' }}
         taints = ['x=group:NoSchedule', 'y:NoExecute']
         ssh.port = 2222
         {CONTROL_PLANE}groups = ['gpu']
         labels.d = 'own'
         taints = ['x=own:NoSchedule']
         ssh.user = 'ops'"
    );
    let host = &read(&text).unwrap().hosts[0];
    assert!(
        host.labels
            .values()
            .map(LabelValue::as_str)
            .eq(["default", "role", "group", "own"])
    );
    assert!(
        host.taints
            .iter()
            .map(|taint| taint.value.as_str())
            .eq(["own", ""])
    );
    let address = host.address.as_ref().unwrap();
    assert_eq!(
        (address.user.as_deref(), address.port),
        (Some("ops"), Some(2222))
    );
}

#[test]
fn ranges_stand_for_many_hosts() {
    let workers = "[[host]]\nname = 'w[08-10]'\naddress = '10.0.0.[21-23]:2222'\nnode-ip = '10.1.0.[1-3]'\nrole = 'worker'";
    let hosts = read(&format!("{CONTROL_PLANE}{workers}")).unwrap().hosts;
    let shown = |host: &Host| {
        format!(
            "{} {} {:?}",
            host.label(),
            host.address.as_ref().unwrap(),
            host.node_ips
        )
    };
    let expected = [
        "w08 10.0.0.21:2222 [10.1.0.1]",
        "w09 10.0.0.22:2222 [10.1.0.2]",
        "w10 10.0.0.23:2222 [10.1.0.3]",
    ];
    assert_eq!(hosts[1..].iter().map(shown).collect::<Vec<_>>(), expected);
}

#[test]
fn roles_and_addresses_are_read_as_people_write_them() {
    for (role, address, shown) in [
        ("Master", "[fd00::1]:2222", "[fd00::1]:2222"),
        ("Control-Plane", "fd00::1", "fd00::1"),
        ("control_plane", "ops@an_alias", "an_alias"),
    ] {
        let host = &read(&format!("[[host]]\naddress = '{address}'\nrole = '{role}'"))
            .unwrap()
            .hosts[0];
        assert_eq!((host.role, &*host.label()), (Role::ControlPlane, shown));
    }
}

#[test]
fn mistakes_are_shown_at_their_line_with_the_fix() {
    for (extra, line, fix) in [
        ("node_ip = '10.0.0.1'", 4, "did you mean `node-ip`"),
        ("name = 'a b'", 4, "use letters, digits"),
        ("groups = ['gpu']", 4, "[group.gpu]"),
        ("taints = ['a=b']", 4, ":NoSchedule"),
        ("labels.a = 'b c'", 4, "not a valid value"),
        ("kubelet-args.'a b' = '1'", 4, "a flag's name"),
        ("dirs.kubelet = '/a/../b'", 4, "absolute path"),
        ("name = 'w[1-2]'", 4, "the same count"),
        (
            "[[host]]\naddress = '10.0.0.1:22'\nrole = 'worker'",
            5,
            "list each host once",
        ),
        (
            "[[host]]\naddress = '-oProxyCommand=id'\nrole = 'worker'",
            5,
            "is not an IP address",
        ),
        (
            "[[host]]\naddress = '10.0.0.256'\nrole = 'worker'",
            5,
            "is not an IP address",
        ),
        (
            "[[host]]\naddress = '10.0.0.2-10.0.0.9'\nrole = 'worker'",
            5,
            "10.0.0.[2-9]",
        ),
        ("ssh.port = '22'", 4, "leave the quotes out"),
        ("groups = 'gpu'", 4, "write ['gpu']"),
        ("ssh = { user = 1.30 }", 4, r#"write "1.30""#),
        ("ssh = 'root'", 4, "under [ssh]"),
        ("name = “a”", 4, "curly"),
        (r#"ssh.key = "C:\Users\me""#, 4, "single quotes"),
        ("[[host]]\naddress = 'a'", 4, "needs role"),
        ("[group.a]\nname = 'b'", 5, "move it to its [[host]]"),
        (
            "[cluster]\npod-cidr = '10.244.1.0/16'",
            5,
            "starts at 10.244.0.0/16",
        ),
        (
            "[cluster]\nvip = '10.0.0.9'\nendpoint = 'lb'",
            6,
            "keep either",
        ),
        ("[cluster]\ncorefile = 'missing'", 5, "cannot read"),
    ] {
        let error = read(&format!("{CONTROL_PLANE}{extra}")).unwrap_err();
        assert!(
            error.contains(&format!("hosts.toml:{line}:")) && error.contains(fix),
            "{extra}\n{error}"
        );
    }
}

#[test]
fn a_password_in_the_file_is_refused_and_not_repeated() {
    let error = read(&format!("{CONTROL_PLANE}ssh.sudo-password = 'hunter2'")).unwrap_err();
    assert!(
        error.contains("{ env =") && !error.contains("hunter2"),
        "{error}"
    );
}

#[test]
fn a_later_schema_is_named_before_its_unknown_keys() {
    let error = read(&format!("schema = 2\nnew-key = 1\n{CONTROL_PLANE}")).unwrap_err();
    assert!(error.contains("use a newer one"), "{error}");
}

#[test]
fn an_even_number_of_control_planes_is_only_a_warning() {
    let inventory = read(&CONTROL_PLANE.replace("10.0.0.1", "10.0.0.[1-2]")).unwrap();
    let warning = &inventory.warnings[0];
    assert!(
        warning.contains("hosts.toml:2:") && warning.contains("odd number"),
        "{warning}"
    );
}

#[test]
fn a_group_without_hosts_is_a_warning() {
    let inventory = read(&format!("{CONTROL_PLANE}[group.Workers]\n[group.worker]")).unwrap();
    assert!(matches!(&inventory.warnings[..], [only] if only.contains("groups = [\"Workers\"]")));
}

#[test]
fn the_first_releases_inventory_is_read() {
    let path =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/formats/inventory-v1.toml");
    let inventory = Inventory::read(&path).unwrap();
    let labels: Vec<_> = inventory.hosts.iter().map(Host::label).collect();
    assert_eq!(labels, ["cp1", "cp2", "cp3", "10.0.0.21:2222", "localhost"]);
    assert_eq!(
        (
            inventory.upgrade.batch.get(),
            inventory.hosts[3].taints.len()
        ),
        (4, 1)
    );
}
