use kbundle_bundles::{Digest, Platform};
use semver::Version;

use super::*;

const HEAD: &str = "name = \"edge\"\nversion = \"1\"\n";
const KUBERNETES: &str = "[kubernetes]\nversion = \"v1.34\"\n";

fn parse(top: &str, tables: &str) -> Result<Manifest, String> {
    let text = format!("{HEAD}{top}\n{KUBERNETES}{tables}");
    Source::from_bytes(Path::new("kbundle.toml"), text.as_bytes())
        .and_then(Manifest::parse)
        .map_err(|error| error.to_string())
}

#[test]
fn three_settings_suffice() {
    let manifest = parse("", "").unwrap();
    assert_eq!(manifest.kubernetes, KubernetesVersion::Minor(34));
    assert_eq!(manifest.platforms, [Platform::Amd64].into());
    assert_eq!(manifest.programs.len(), Program::ALL.len() - 1);
    assert!(
        !parse("", "[runtime]\ncrictl = false")
            .unwrap()
            .programs
            .contains_key(&Program::Crictl)
    );
}

#[test]
fn image_names_are_normalised_as_the_cri_does() {
    let digest = Digest::of("");
    for (written, normal) in [
        ("busybox", "docker.io/library/busybox:latest"),
        ("index.docker.io/busybox:1", "docker.io/library/busybox:1"),
        ("bitnami/redis:7", "docker.io/bitnami/redis:7"),
        ("localhost:5000/a/b", "localhost:5000/a/b:latest"),
        (&format!("q.io/a@{digest}"), &format!("q.io/a@{digest}")),
        (&format!("q.io/a:1@{digest}"), &format!("q.io/a:1@{digest}")),
    ] {
        assert_eq!(written.parse::<ImageName>().unwrap().to_string(), normal);
    }
}

#[test]
fn roles_in_only_are_normalised() {
    let manifest = parse(
        r#"images = [{ name = "a:1", only = ["Master", "GPU"] }]"#,
        "",
    )
    .unwrap();
    assert_eq!(manifest.images[0].only.to_string(), "GPU,control-plane");
}

#[test]
fn mistakes_are_refused_at_their_line() {
    for (top, tables, expected) in [
        (
            "schema = 2\nnew = 1",
            "",
            "3:10: this kbundle knows only schema 1",
        ),
        ("", "images = []", "move it above the first [table]"),
        ("", "colour = 1", "expected `version` or `etcd`\n"),
        ("", "[runtime]\ncrictl = 1.30", "write \"1.30\""),
        ("platforms = []", "", "3:13: list at least one platform"),
        (
            r#"platforms = ["linux/amd46"]"#,
            "",
            "did you mean `linux/amd64`?",
        ),
        (
            r#"images = ["Busybox"]"#,
            "",
            "3:11: \"docker.io/library/Busybox\" is not a repository",
        ),
        (
            r#"images = ["a:1", "docker.io/library/a:1"]"#,
            "",
            "3:18: docker.io/library/a:1 is listed twice",
        ),
        (
            r#"images = [{ name = "a", form = "oci:a" }]"#,
            "",
            "did you mean `from`?",
        ),
        (r#"images = [{ name = "a", from = "a" }]"#, "", "`oci:PATH`"),
        (
            r#"images = [{ name = "a", only = [] }]"#,
            "",
            "names no role or group",
        ),
        (
            "",
            "[runtime]\ncni_plugins = \"1.1.1\"",
            "7:1: unknown key `cni_plugins`; did you mean `cni-plugins`?",
        ),
        (
            "",
            "[runtime]\ncontainerd = \"1.6.38\"",
            "7:14: containerd 1.6.38 is too old for Kubernetes 1.34",
        ),
        ("", "[runtime]\nrunc = \"1.2\"", "expected a full version"),
        (
            "",
            "[sources]\nkubelett = \"file:a\"",
            "did you mean `kubelet`?",
        ),
        (
            "",
            "[sources]\nrunc = { from = \"file:a\", sha256.arm64 = \"0\" }",
            "not the architecture of a listed",
        ),
        (
            "",
            "[[addon]]\nname = \"web\"",
            "7:8: an add-on has either `manifests` or a `chart`",
        ),
        ("", "[packages]\n\"debian:12\" = []", "7:15: name a package"),
    ] {
        let error = parse(top, tables).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn unsupported_combinations_are_known() {
    assert!(
        "1.30.9"
            .parse::<KubernetesVersion>()
            .unwrap_err()
            .contains("1.31 and later")
    );
    assert!(Program::Containerd.minimum(36) > Version::new(1, 7, 99));
    for program in Program::ALL {
        for minor in 31..=38 {
            assert!(program.default_version(&Version::new(1, minor, 0)) >= program.minimum(minor));
        }
    }
}

#[test]
fn credentials_in_a_url_are_refused_and_not_repeated() {
    for url in [
        "https://me:hunter2@example.com/runc",
        "https://example.com/runc?key=hunter2",
    ] {
        let error = parse("", &format!("[sources]\nrunc = \"{url}\"")).unwrap_err();
        assert!(
            error.contains("credentials in the lock") && !error.contains("hunter2"),
            "{error}"
        );
    }
}

#[test]
fn a_ready_add_on_takes_one_line() {
    let addon = |lines: &str| {
        Ok::<_, String>(parse("", &format!("[[addon]]\n{lines}"))?.addons[0].completed(None))
    };
    for network in ["calico", "cilium", "flannel"] {
        let addon = addon(&format!("ready = '{network}'")).unwrap();
        assert_eq!(
            (&*addon.name, addon.pod_network, addon.network_policy),
            (network, true, network != "flannel")
        );
    }
    let own = addon("ready = 'traefik'\nname = 'door'\nnamespace = 'edge'\nversion = '40.0.0'\nvalues = 'own.yaml'").unwrap();
    assert_eq!(
        (&*own.name, own.namespace.as_deref()),
        ("door", Some("edge"))
    );
    assert_eq!(own.values, ["ready:traefik-1", "file:own.yaml"]);
    assert!(
        matches!(own.chart, Some(ChartRequest::Named { version: Some(version), .. }) if version == "40.0.0")
    );
    for (lines, error) in [
        ("ready = 'metal'", "local-path, metallb"),
        ("ready = 'metallb'\nchart = 'chart'", "or is `ready`"),
        (
            "ready = 'calico'\nvalues = 'own.yaml'",
            "only a chart takes",
        ),
        ("ready = 'metallb'\nversion = 'latest'", "a full version"),
        (
            "name = 'a'\nchart = 'chart'\nversion = '1.0.0'",
            "goes with `ready`",
        ),
        ("chart = 'chart'", "needs a `name`"),
    ] {
        let found = addon(lines).unwrap_err();
        assert!(found.contains(error), "{found}");
    }
}

#[test]
fn the_first_releases_manifest_and_lock_are_read() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/formats");
    assert_eq!(
        Manifest::read(&fixtures.join("manifest-v1.toml"))
            .unwrap()
            .images
            .len(),
        2
    );
    let source = Source::read(&fixtures.join("lock-v1.lock")).unwrap();
    let lock = crate::parse_lock(&source).unwrap();
    assert_eq!(crate::lock_text(&lock).unwrap(), source.text());

    // The sections that may follow a lock's images.
    let extras = std::fs::read_to_string(fixtures.join("lock-v1-extras.toml")).unwrap();
    let text = format!("{}{extras}", source.text());
    let source = Source::from_bytes("full.lock".as_ref(), text.as_bytes()).unwrap();
    let lock = crate::parse_lock(&source).unwrap();
    assert_eq!(crate::lock_text(&lock).unwrap(), text);
}

#[test]
fn a_lock_that_carries_its_manifest_is_read_whole() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/formats");
    let source = Source::read(&fixtures.join("lock-recipe-v2.lock")).unwrap();
    let lock = crate::parse_lock(&source).unwrap();
    assert!(lock.manifest.is_some());
    assert_eq!(crate::lock_text(&lock).unwrap(), source.text());
}

#[test]
fn etcd_3_5_ends_with_kubernetes_1_35() {
    let parse = |version: &str| {
        let text = format!(
            "name = 'a'\nversion = '1'\nkubernetes = {{ version = '{version}', etcd = '3.5.26-0' }}"
        );
        Manifest::parse(Source::from_bytes("a.toml".as_ref(), text.as_bytes()).unwrap()).is_ok()
    };
    assert_eq!(["1.35", "1.36"].map(parse), [true, false]);
}
