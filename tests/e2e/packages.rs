//! Packages for the RPM family, through Debian's build of the real dnf.

mod sweep {
    use kbundle_tests::{Lab, Vendor};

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
    fn rpms_come_from_an_iso_a_repository_or_a_directory_and_downgrade_nothing() {
        let (vendor, lab) = (Vendor::start(&["dnf", "rpm"]), Lab::new());
        vendor.sh(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/setup/install-packages createrepo-c dnf dnf-plugins-core gpg gpg-agent libarchive-tools rpm\n",
            include_str!("../fixtures/make-rpms.sh")
        ));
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
        let apply = || lab.run_with("apply", &vendor.path("1.kb"));
        apply().success();
        let pretend = |id: &str| {
            cp1.sh(&format!("rm /etc/os-release; printf 'ID=\"{id}\"\\nVERSION_ID=\"9.4\"\\n' >/etc/os-release; mkdir -p /etc/dnf/vars; echo 9 >/etc/dnf/vars/releasever"))
        };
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
