//! Random bytes for keys and tokens.

pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the operating system provides random numbers");
    bytes
}

/// Twice `bytes` digits, at most 64.
pub fn random_hex(bytes: usize) -> String {
    hex::encode(&random_bytes::<32>()[..bytes])
}
