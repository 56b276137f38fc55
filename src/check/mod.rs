//! Proves a device's kernels and upload paths right, against the scalar back end.

pub mod attention;
pub mod case;
mod checker;
pub mod products;
pub mod recurrent;
pub mod rowwise;
#[cfg(test)]
mod tests;
pub mod weights;

pub use checker::{Checker, Finding};
