//! What `support` makes of the inventory. What it takes from hosts is tested in `tests/e2e`.

use crate::world::World;

#[test]
fn no_value_of_an_add_on_is_in_the_archive() {
    let world = World::new();
    let addon = r#"
[addon.web]
timeout = "7m"
values-file = "web.yaml"
[addon.web.values]
adminPass = "LEAK"
db = { connectionString = "LEAK in the inventory", name = "LEAK", keyFile = "/LEAK.pem" }
rest = [987654321, 0.987654321, true, 1987-06-05, [{ env = "LEAK" }]]
"#;
    world.write("web.yaml", "licence: [{text: LEAK in the file}]");
    let complaint = "echo 'saw LEAK in the inventory and LEAK in the file' >&2";
    world.unreachable_host(addon, complaint);
    world
        .sh("kbundle support; tar -xf kbundle-support.tar.gz")
        .ok();
    let all = world.sh("cat kbundle-support/*.*");
    all.ok()
        .never_says("LEAK")
        .says("saw [secret] and [secret]");

    let hosts = String::from_utf8(world.read("kbundle-support/hosts.toml")).unwrap();
    let hosts: toml::Table = hosts.parse().unwrap();
    let blank = toml::toml! {
        timeout = "7m"
        values-file = "web.yaml"
        [values]
        adminPass = "[secret]"
        db = { connectionString = "[secret]", name = "[secret]", keyFile = "[secret]" }
        rest = ["[secret]", "[secret]", "[secret]", "[secret]", [{ env = "[secret]" }]]
    };
    assert_eq!(hosts["addon"]["web"], blank.into());
}
