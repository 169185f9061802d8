//! The host's files, programs, services and facts.

pub mod boot;
mod cgroups;
pub mod command;
pub mod diagnosis;
pub mod facts;
pub mod files;
pub mod hosts_file;
pub mod lock;
pub mod logs;
pub mod own_program;
pub mod process;
pub mod script;
pub mod systemd;
pub mod unit_file;
