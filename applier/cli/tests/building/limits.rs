//! Input that is far too large, deep or repetitive is refused by name, within 1 GB of memory.

use crate::world::{Ran, World};

fn capped(world: &World, arguments: &str) -> Ran {
    // With two threads, since each one's stack counts. The limit on processor time only ends a run that has gone astray.
    world.sh(&format!(
        "ulimit -d 1000000; ulimit -t 30; export RAYON_NUM_THREADS=2; kbundle {arguments}"
    ))
}

/// 20,000 aliases of a list of 20,000.
fn aliases() -> String {
    format!(
        "a: &a [{}]\nb: [{}]\n",
        "1,".repeat(20_000),
        "*a,".repeat(20_000)
    )
}

fn lines(count: usize, line: impl Fn(usize) -> String) -> String {
    (0..count).map(|number| line(number) + "\n").collect()
}

fn config_map(text: &str) -> String {
    let map = serde_json::json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "big"}, "data": {"a": text}});
    map.to_string()
}

#[test]
fn another_installers_inventory() {
    let world = World::new();
    let sealos = "apiVersion: apps.sealos.io/v1beta1\nkind: Cluster\nspec:\n  hosts:\n";
    let kubekey = "apiVersion: kubekey.kubesphere.io/v1alpha2\nkind: Cluster\nspec:\n  roleGroups:\n    worker:\n";
    let ranges = |form: &str| lines(400, |it| form.replace('N', &it.to_string()));
    for (text, cause) in [
        (aliases(), "use fewer aliases"),
        ("[".repeat(200_000), "128 levels"),
        (format!("[a]\nw{}", "[1:1]".repeat(100_000)), "512 bytes"),
        (format!("[a]\nw b={}", "[".repeat(200_000)), "128 levels"),
        (format!("[a]\n{}", ranges("wN-[1:5000]")), "10000 hosts"),
        (format!("[a]\n{}", ranges("w[1:5000]")), "5000000 variables"),
        (
            format!(
                "[a]\nw[1:5000]\n[a:vars]\n{}",
                lines(50_000, |it| format!("v{it}=1"))
            ),
            "5000000 variables",
        ),
        (
            format!(
                "[g0]\nw\n{}",
                lines(20_000, |it| format!("[g{}:children]\ng{it}", it + 1))
            ),
            "5000000 variables",
        ),
        (
            sealos.to_owned() + &ranges("  - ips: [10.0.0.1-10.0.19.1]"),
            "10000 hosts",
        ),
        (
            kubekey.to_owned() + &ranges("    - wN-[1:5000]"),
            "10000 hosts",
        ),
        (
            format!(
                "{}[{}]{}",
                "{a: {children: ".repeat(60),
                "1,".repeat(300_000),
                "}}".repeat(60)
            ),
            "lists no hosts",
        ),
        ("#".repeat(5 << 20), "4 MiB"),
    ] {
        world.write("theirs", text);
        capped(&world, "init new --from theirs")
            .exits(2)
            .says(cause);
    }
}

#[test]
fn an_inventory() {
    let world = World::new();
    let range = |it| format!("[[host]]\naddress = 'h{it}-[1-5000]'\nrole = 'worker'");
    let labels = lines(20_000, |it| format!("labels.l{it} = 'a'"));
    for (text, cause) in [
        (lines(400, range), "10000 hosts"),
        (
            format!("[defaults]\n{labels}{}", range(0)),
            "128 MiB in all",
        ),
        (
            format!(
                "merge.kubelet.x = [{}]\n{}",
                "{a=1},".repeat(1500),
                range(0)
            ),
            "128 MiB in all",
        ),
        (range(0).replace("h0", &"h".repeat(1 << 20)), "512 bytes"),
        (format!("a = {}", "[".repeat(200_000)), "80 levels"),
        (format!("{}a = 1", "a.".repeat(200_000)), "80 levels"),
        (format!("a = [{}]", "1,".repeat(3 << 20)), "4 MiB"),
    ] {
        world.write("hosts.toml", text);
        capped(&world, "status").exits(2).says(cause);
    }
}

#[test]
fn an_add_on() {
    let world = World::new();
    world.manifest("", "[[addon]]\nname = 'big'\nmanifests = 'big.yaml'");
    let small = format!(
        "---\n{}\n",
        config_map("").replace(r#""a":"""#, &format!(r#""a":[{}1]"#, "1,".repeat(9_000)))
    );
    for (text, cause) in [
        (aliases(), "use fewer aliases"),
        (
            config_map(&aliases()),
            "in a text of ConfigMap/big: with its aliases expanded",
        ),
        ("[".repeat(200_000), "128 levels"),
        (small.repeat(120), "1000000 keys and values"),
    ] {
        world.write("big.yaml", text);
        capped(&world, "lock").exits(1).says(cause);
    }
    // A text need not be YAML, and is searched all the same.
    world.write(
        "big.yaml",
        config_map(&format!(
            "a: {}\nimage: example.com/hidden:1",
            "[".repeat(600_000)
        )),
    );
    capped(&world, "lock").exits(1).says("example.com/hidden:1");
}

#[test]
fn a_list_of_images_with_any_line_ends_or_too_many() {
    let world = World::new();
    world.manifest("image-lists = ['images.txt']", "");
    for end in ["", "\n"] {
        world.write("images.txt", format!("# ours\rexample.com/web:1\r{end}"));
        world.run("lock").ok();
        world.image("example.com/web:1");
    }
    world.write("images.txt", lines(60_000, |it| format!("a:{it}")));
    capped(&world, "lock").exits(2).says("50000 images");
}

#[test]
fn a_directory_in_place_of_a_file() {
    let world = World::new();
    world.write("site/a", "");
    for table in [
        "[[file]]\nfrom = 'site'\nto = '/etc/site'",
        "[[hook]]\nscript = 'site'\nwhen = 'after-join'",
    ] {
        world.manifest("", table);
        world
            .run("lock")
            .exits(1)
            .says("is a directory; name a file")
            .never_says("os error");
    }
}
