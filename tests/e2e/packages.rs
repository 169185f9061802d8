//! OS packages, through the real apt and Debian's build of the real dnf.

use kbundle_tests::{Host, Vendor};

/// It has run `make-rpms.sh`, and then `script`.
pub fn vendor_of_rpms(script: &str) -> Vendor {
    with_rpms(Vendor::start(&["dnf", "rpm"]), script)
}

pub fn with_rpms(vendor: Vendor, script: &str) -> Vendor {
    let make_rpms = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/setup/install-packages apt-utils createrepo-c dnf dnf-plugins-core gpg gpg-agent libarchive-tools rpm\n",
        include_str!("../fixtures/make-rpms.sh")
    );
    vendor.sh(&format!("{make_rpms}{script}"));
    vendor
}

pub fn pretend(host: &Host, id: &str, version: &str) {
    host.sh(&format!("rm /etc/os-release; printf 'ID=\"{id}\"\nVERSION_ID=\"{version}\"\n' >/etc/os-release; mkdir -p /etc/dnf/vars; echo 9 >/etc/dnf/vars/releasever"));
}

mod sweep {
    use kbundle_tests::Lab;

    use super::{pretend, vendor_of_rpms};
    use crate::upgrade::inventory_of;

    const SOURCES: [(&str, &str); 4] = [
        ("rocky:9", r#"from = "dvd.iso""#),
        (
            "almalinux:9",
            r#"from = "https://rpms.example.com", keyring = "key.asc""#,
        ),
        ("rhel:9", r#"from = "loose""#),
        ("ol:9", r#"from = ["loose", "served/rpms"]"#),
    ];

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn named_packages_rise_to_the_locked_version_with_apt_and_dnf() {
        let vendor = vendor_of_rpms(include_str!("../fixtures/make-versions.sh"));
        let lab = Lab::new();
        for suite in ["old", "new"] {
            let names = r#""ahead", "renumbered", "rising""#;
            let from = format!(
                r#""https://debian.example.com bookworm main", "https://debs.example.com {suite} main""#
            );
            let sets = format!(
                r#"[packages]
                "debian:12" = {{ names = ["dnf", "rpm", {names}], from = [{from}], keyring = "debs.asc" }}
                "rocky:9" = {{ names = [{names}], from = "{suite}" }}"#
            );
            std::fs::write(vendor.path("site.toml"), sets).unwrap();
            vendor.build("", &format!("{suite}.kb")).success();
        }
        let hosts = lab.boot_all(["cp1", "w1"]);
        let [cp1, w1] = &hosts;
        inventory_of(&lab, &hosts);
        let apply =
            |flags: &str, bundle| lab.run_with(&format!("apply {flags}"), &vendor.path(bundle));
        apply("--yes", "old.kb").success();
        inventory_of(&lab, &hosts[..1]);
        pretend(cp1, "rocky", "9.4");
        apply("--dry-run", "old.kb")
            .success()
            .says("rising 1:1.9-1");
        apply("--yes", "old.kb").success();

        let rises = "rising 1:1.9-1 → 1:1.10-1";
        let ends_at_the_higher_versions = |query: &str| {
            apply("--yes", "new.kb").success();
            let installed = cp1.sh(&format!("{query} ahead renumbered rising"));
            assert_eq!(installed, "1:1.0-1 1:1.0-1 1:1.10-1 ");
            apply("--yes", "new.kb").success().says("Nothing to do");
        };
        // With this, `dnf install NAME` leaves an installed package as it is.
        cp1.write("/etc/dnf/dnf.conf", "[main]\nbest=False\n");
        apply("--dry-run", "new.kb")
            .success()
            .says(rises)
            .says("renumbered 2.0-1 → 1:1.0-1");
        ends_at_the_higher_versions("rpm -q --qf '%{EVR} '");

        pretend(cp1, "debian", "12");
        apply("--dry-run", "new.kb")
            .success()
            .says(rises)
            .never_says("ahead");
        lab.run("status").says(&format!("install {rises}"));
        // The hosts run this bundle already, so a script that does not consent gets the rest done.
        cp1.sh("rm /etc/sysctl.d/*kbundle*");
        lab.run_with("apply", &vendor.path("new.kb"))
            .success()
            .says("Left for a later run: cp1: install");
        assert_eq!(
            cp1.sh("ls /etc/sysctl.d/*kbundle* >/dev/null; dpkg-query -W -f '${Version}' rising"),
            "1:1.9-1"
        );
        // apt succeeds without having done it.
        cp1.write(
            "/etc/apt/preferences.d/site",
            "Package: rising\nPin: version 1:1.9-1\nPin-Priority: 1001\n",
        );
        inventory_of(&lab, &hosts);
        apply("--yes", "new.kb")
            .exits(1)
            .says(&format!("did not install {rises}"));
        assert_eq!(w1.sh("dpkg-query -W -f '${Version}' rising"), "1:1.9-1");
        cp1.sh("rm /etc/apt/preferences.d/site");
        ends_at_the_higher_versions("dpkg-query -W -f '${Version} '");
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn rpms_come_from_an_iso_a_repository_or_a_directory_and_downgrade_nothing() {
        let (vendor, lab) = (vendor_of_rpms(""), Lab::new());
        let sets = SOURCES
            .map(|(release, from)| format!("\"{release}\" = {{ names = [\"tool\"], {from} }}\n"))
            .concat();
        let debian = r#""debian:12" = { names = ["dnf", "rpm"], from = "https://debian.example.com bookworm main" }"#;
        let build = |sets: &str| {
            std::fs::write(
                vendor.path("site.toml"),
                format!("[packages]\n{debian}\n{sets}"),
            )
            .unwrap();
            vendor.build("", "1.kb")
        };
        build(r#""rocky:9" = { names = ["tool"], from = "loose", keyring = "key.asc" }"#)
            .exits(1)
            .says("no key in key.asc has signed");
        build(&sets).success();
        let locked = vendor.sh("grep -o '[^\"]*[.]rpm' kbundle.lock | sort -u");
        assert!(
            locked.contains("iso:dvd.iso#Base/library-1-1.noarch.rpm")
                && !locked.contains("unrelated"),
            "{locked}"
        );

        let hosts = lab.boot_all(["cp1"]);
        let [cp1] = &hosts;
        inventory_of(&lab, &hosts);
        let apply = || lab.run_with("apply --yes", &vendor.path("1.kb"));
        apply().success();
        let pretend = |id| pretend(cp1, id, "9.4");
        let installed = || cp1.sh("HOME=/root rpm -qa | sort | xargs");
        pretend("rocky");
        apply().success();
        assert_eq!(
            installed(),
            "data-1-1.noarch library-1-1.noarch tool-1-1.noarch"
        );
        apply().success().says("Nothing to do");

        cp1.write(
            "/root/newer.rpm",
            std::fs::read(vendor.path("library-2-1.noarch.rpm")).unwrap(),
        );
        cp1.sh("export HOME=/root; rpm -e tool; rpm -U /root/newer.rpm");
        pretend("almalinux");
        apply()
            .exits(1)
            .says("library = 1")
            .says("lock --update packages");
        assert_eq!(installed(), "data-1-1.noarch library-2-1.noarch");
        pretend("fedora");
        apply().success().says("no packages for fedora:9.4");
        cp1.sh("test ! -e /run/kbundle-packages; ! grep -rs kbundle /etc/yum.repos.d /etc/dnf");
    }
}
