//! Every modelled command, against simulated hosts.

mod histories;
mod interruptions;
mod plans;
mod remedies;
mod sequences;

const FIVE: [&str; 5] = ["cp1", "cp2", "cp3", "w1", "w2"];
