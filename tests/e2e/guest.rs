//! The QEMU guest itself, and the lab on the guest's cgroup v2.

mod sweep {
    use std::env;

    use kbundle_tests::{Guest, GuestFiles};

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn a_guest_has_its_own_swap_modules_and_sysctls_and_a_reboot_resets_them() {
        let mut guest = Guest::boot(GuestFiles::new());
        let state = "wc -l </proc/swaps; grep -c '^br_netfilter ' /proc/modules || true; sysctl -n vm.swappiness";
        guest.sh(
            "dd if=/dev/zero of=/swap bs=1M count=8; chmod 600 /swap; mkswap /swap; swapon /swap
             modprobe br_netfilter; sysctl vm.swappiness=7",
        );
        assert_eq!(guest.sh(state), "2\n1\n7");
        assert_eq!(guest.sh("ip route | cut -d' ' -f1"), "10.0.2.0/24");

        guest.reboot();
        assert_eq!(guest.sh(state), "1\n0\n60");
        guest.sh("test -e /swap");
    }

    #[test]
    #[ignore = "needs root and the lab: run tests/run --all"]
    fn the_lab_works_on_cgroup_v2() {
        let tests = env::current_exe().unwrap();
        let files = GuestFiles::new();
        files.copy_program(&tests);
        files.copy_lab();
        let guest = Guest::boot(files);
        assert_eq!(guest.sh("stat -fc %T /sys/fs/cgroup"), "cgroup2fs");

        let run = guest.try_sh(&format!(
            "'{}/as-root' '{}' --ignored --test-threads 1 --exact {}",
            env!("CARGO_MANIFEST_DIR"),
            tests.display(),
            "lab::a_power_cycle_keeps_the_disk_and_loses_the_rest lab::a_failing_test_leaves_nothing"
        ));
        run.success().says("2 passed");
    }
}
