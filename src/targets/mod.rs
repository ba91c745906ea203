//! One directory for each kind of target, registered in `registry`.

#[cfg(test)]
#[expect(dead_code, reason = "the example of CONTRIBUTING.md is compiled, but not registered")]
mod example;
mod file;
mod http;
mod orion;
pub mod registry;
pub mod unomi;
