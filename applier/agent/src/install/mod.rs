//! Puts a bundle's programs, images, packages and files in place.

pub mod damage;
pub mod images;
pub mod packages;
pub mod parts;
pub mod programs;
pub mod site_files;
mod unsynced;
