//! The `SHMEM_` environment variables.

use lamellae::{Result, World};
use lamellae_core::backend::print_line;

use crate::call::invalid;

const HELP: &str = "\
SHMEM_VERSION         prints the library's version at start-up
SHMEM_INFO            prints this text
SHMEM_DEBUG           has each PE say which backend it uses, and how many bytes that carried
SHMEM_SYMMETRIC_SIZE  is checked, and not needed: the heap grows on demand
`lamellae-run --info` lists the runtime's own settings.";

/// Its value under today's name, or else under the deprecated one.
fn variable(suffix: &str) -> Option<(String, String)> {
    let read = |prefix| {
        let name = format!("{prefix}_{suffix}");
        std::env::var_os(&name).map(|value| (name, value.to_string_lossy().into_owned()))
    };
    read("SHMEM").or_else(|| read("SMA"))
}

/// A number that is not negative, and then perhaps a multiplier, after which anything may follow.
fn is_size(text: &str) -> bool {
    let number = text.split(['k', 'K', 'm', 'M', 'g', 'G', 't', 'T']).next().unwrap_or_default();
    number.trim().parse().is_ok_and(|number: f64| number.is_finite() && number >= 0.0)
}

pub(crate) fn check() -> Result<()> {
    match variable("SYMMETRIC_SIZE").filter(|(_, value)| !is_size(value)) {
        Some((name, value)) => invalid(format!("{name} is {value:?}, but must be a size such as 1.5G, or unset")),
        None => Ok(()),
    }
}

/// Prints what the variables ask for.
pub(crate) fn announce(world: &World) {
    let (me, is_set) = (world.my_pe(), |suffix| variable(suffix).is_some());
    if me == 0 && (is_set("VERSION") || is_set("INFO")) {
        print_line(&format!("Lamellae {}, OpenSHMEM 1.5", env!("CARGO_PKG_VERSION")));
    }
    if me == 0 && is_set("INFO") {
        print_line(HELP);
    }
    if is_set("DEBUG") {
        let way = if world.is_direct() { "by loads and stores" } else { "through the runtime" };
        print_line(&format!(
            "lamellae: PE {me} of {} uses {}, and reaches memory {way}",
            world.num_pes(),
            world.backend()
        ));
    }
}

/// Prints what they ask for at the end.
pub(crate) fn sum_up(world: &World) {
    if variable("DEBUG").is_some() {
        print_line(&format!(
            "lamellae: PE {} is done; the backend carried {} bytes for it",
            world.my_pe(),
            world.backend_bytes()
        ));
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn sizes_follow_the_specification() {
        assert!(["0", "20m", "3.1M", ".5m", "20kk", "1e3", "2GB"].into_iter().all(super::is_size));
        assert!(!["", "-1", "lots", "1x", "inf", "G"].into_iter().any(super::is_size));
    }
}
