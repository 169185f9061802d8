//! Charts and packages as vendors really publish them.

use std::fs;

use kbundle_tests::{Output, Run, Vendor};

fn build(vendor: &Vendor, site: &str) -> Output {
    fs::write(vendor.path("site.toml"), site).unwrap();
    vendor.build("", "1.kb")
}

mod sweep {
    use super::*;

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_chart_sees_built_in_kinds_and_its_refusals_name_the_way_out() {
        let vendor = Vendor::start(&["dnf", "rpm"]);
        vendor.publish_images("sweep:1");
        vendor.sh(r#"mkdir -p own/templates served/charts; printf 'apiVersion: v2\nname: own\nversion: 1.0.0\n' >own/Chart.yaml
            cat >own/templates/pod.yaml <<'END'
{{- if .Capabilities.APIVersions.Has "batch/v1/CronJob" }}
apiVersion: v1
kind: Pod
metadata: {name: {{ required "set a password" .Values.password }}}
spec: {containers: [{name: a, image: "apps.example.com/sweep:1"}]}
{{- end }}
END
            helm package own -d served/charts; helm repo index served/charts
            sed -i -E "s/digest: .*/digest: $(printf 'a%.0s' {1..64})/" served/charts/index.yaml
            echo 'password: placeholder' >values.yaml"#);
        let addon = "[[addon]]\nname = 'own'\n";
        let by_url = r#"chart = "https://charts.example.com/own-1.0.0.tgz""#;
        build(
            &vendor,
            &format!(
                "{addon}chart = {{ repository = 'https://charts.example.com', name = 'own' }}"
            ),
        )
        .exits(1)
        .says(by_url);
        build(&vendor, &format!("{addon}{by_url}"))
            .exits(1)
            .says("set a password")
            .says("give a placeholder");
        build(&vendor, &format!("{addon}{by_url}\nvalues = 'values.yaml'"))
            .success()
            .says("apps.example.com/sweep:1");

        vendor.sh(
            "mv 1.kb 0.kb; echo '# remark' >>own/templates/pod.yaml; echo 'size: 2' >>values.yaml",
        );
        build(
            &vendor,
            &format!("{addon}chart = 'own'\nvalues = 'values.yaml'"),
        )
        .success();
        let diff = vendor.sh(&format!(
            "'{}' diff 0.kb 1.kb",
            kbundle_tests::kbundle_bin().display()
        ));
        for text in [
            "own: chart/templates/pod.yaml\n",
            "+# remark",
            "own: values 1\n",
            "+size: 2",
        ] {
            assert!(diff.contains(text), "{diff}");
        }
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_kustomize_directory_is_pinned_as_kubectl_renders_it() {
        let vendor = Vendor::start(&["dnf", "rpm"]);
        vendor.publish_images("web:2");
        vendor.sh(r#"mkdir base overlay
            echo '{apiVersion: v1, kind: Pod, metadata: {name: web}, spec: {containers: [{name: a, image: web}]}}' >base/pod.yaml
            echo 'resources: [pod.yaml]' >base/kustomization.yaml
            echo '{resources: [../base], images: [{name: web, newName: apps.example.com/web, newTag: "2"}]}' >overlay/kustomization.yaml"#);
        let site = "[[addon]]\nname = 'web'\nmanifests = 'overlay'";
        build(&vendor, site)
            .success()
            .says("apps.example.com/web:2");
        vendor.sh("mv 1.kb 0.kb; mv overlay away");
        build(&vendor, site).success();
        vendor.sh("cmp 0.kb 1.kb; mv away overlay; echo 'resources: [https://git.example.com/base]' >base/kustomization.yaml");
        build(&vendor, site).exits(1).says("not on this machine");
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn an_rpm_brings_its_conditional_needs_and_an_apt_line_may_name_the_architecture() {
        let vendor = crate::packages::vendor_of_rpms(
            r#"
            package guard 1; package policy-data 1; package policy 1 'Requires: policy-data'
            package widget 1 'Requires: (policy = 1 if guard), (not-offered if guard)'
            createrepo_c --quiet built
            mkdir -p deb/DEBIAN; place=served/debs/$(dpkg --print-architecture); mkdir -p "$place"
            printf 'Package: gadget\nVersion: 1\nArchitecture: all\nMaintainer: x\nDescription: x\n' >deb/DEBIAN/control
            dpkg-deb --build deb "$place/gadget_1_all.deb"; cd "$place"
            apt-ftparchive packages . >Packages; apt-ftparchive release . | gpg --quiet --clearsign >../InRelease; mv ../InRelease .
            gpgconf --kill gpg-agent"#,
        );
        let sets = r#"[packages]
            "rocky:9" = { names = ["widget"], from = "built" }
            "debian:12" = { names = ["gadget"], keyring = "key.asc", from = "https://debs.example.com/$(ARCH) /" }"#;
        build(&vendor, sets).success();
        vendor
            .build_command("")
            .args(["--locked", "-o", "2.kb"])
            .run()
            .success();
        assert_eq!(
            vendor.sh("grep -Eo '[^/]*[.](rpm|deb)' kbundle.lock | sort | xargs"),
            "gadget_1_all.deb policy-1-1.noarch.rpm policy-data-1-1.noarch.rpm widget-1-1.noarch.rpm"
        );
    }
}
