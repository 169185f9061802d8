#![no_main]

use std::{env, sync::LazyLock};

static TARGET: LazyLock<fn(&[u8])> =
    LazyLock::new(|| kbundle_fuzz::target(&env::var("TARGET").expect("run tests/fuzz/run")));

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
