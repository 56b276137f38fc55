//! Turns each kernel into dispatches of bounded work, and chooses among the shaders' variants.

pub(super) mod attention;
pub mod catalogue;
pub mod choices;
pub(super) mod experts;
pub mod index;
pub mod method;
pub(super) mod peak;
pub(super) mod product;
pub(super) mod recurrent;
pub(super) mod rowwise;
#[cfg(test)]
mod translation_tests;
pub mod tuning;
