//! Handler ids, without registration.
//!
//! Each message type puts an entry function for its sends, and one for its calls, in one linker section, if the program
//! makes any. The id is the index there. It is the same on every PE because they all run one binary, and no address ever
//! travels.

use std::any::type_name;
use std::arch::asm;

use lamellae_core::Pe;

use super::Spares;
use crate::base::Base;
use crate::error::ThinResult;

/// The records of one frame that are for one handler.
pub(crate) struct Run<'a> {
    pub(crate) base: &'a Base,
    pub(crate) from: Pe,
    /// No messages follow in the frame.
    pub(crate) is_last: bool,
    pub(crate) count: u32,
    pub(crate) records: &'a [u8],
    pub(crate) spares: &'a Spares,
}

pub(crate) trait Handler {
    fn handle(run: &Run<'_>) -> ThinResult<()>;
}

pub(super) type Entry = fn(&Run<'_>) -> ThinResult<()>;

fn entry<H: Handler>(run: &Run<'_>) -> ThinResult<()> {
    H::handle(run)
}

unsafe extern "C" {
    #[link_name = "__start_lamellae_handlers"]
    safe static START: [usize; 0];
    #[link_name = "__stop_lamellae_handlers"]
    safe static STOP: [usize; 0];
    /// A second section has a function that gives each entry's type.
    #[link_name = "__start_lamellae_names"]
    safe static NAMES_START: [usize; 0];
    #[link_name = "__stop_lamellae_names"]
    safe static NAMES_STOP: [usize; 0];
}

/// The id of `H`. Each place where this is inlined adds an entry, so a type may have several ids.
#[inline(always)]
pub(crate) fn id<H: Handler>() -> u32 {
    if cfg!(lamellae_portable) {
        return id_portably::<H>();
    }
    let slot: usize;
    // SAFETY: this adds one pointer to a function of type `Entry` to the table, and only computes that pointer's address.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            ".pushsection lamellae_handlers,\"awR\"", ".balign 8", "2: .quad {entry}", ".popsection",
            ".pushsection lamellae_names,\"awR\"", ".balign 8", ".quad {name}", ".popsection",
            "lea {slot}, [rip + 2b]",
            entry = sym entry::<H>, name = sym type_name::<H>, slot = out(reg) slot, options(pure, nomem, nostack, preserves_flags),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            ".pushsection lamellae_handlers,\"awR\"", ".balign 8", "2: .quad {entry}", ".popsection",
            ".pushsection lamellae_names,\"awR\"", ".balign 8", ".quad {name}", ".popsection",
            "adrp {slot}, 2b", "add {slot}, {slot}, :lo12:2b",
            entry = sym entry::<H>, name = sym type_name::<H>, slot = out(reg) slot, options(pure, nomem, nostack, preserves_flags),
        );
    }
    (slot.wrapping_sub((&raw const START).addr()) / size_of::<Entry>()) as u32
}

/// [`id`] without any CPU's instructions: it adds the entry with assembler directives alone, and searches for it.
#[inline(never)]
fn id_portably<H: Handler>() -> u32 {
    // SAFETY: this runs no instruction. It adds one pointer to a function of type `Entry` to the table.
    unsafe {
        asm!(
            ".pushsection lamellae_handlers,\"awR\"", ".balign 8", ".quad {entry}", ".popsection",
            ".pushsection lamellae_names,\"awR\"", ".balign 8", ".quad {name}", ".popsection",
            entry = sym entry::<H>, name = sym type_name::<H>, options(nomem, nostack, preserves_flags),
        );
    }
    let len = ((&raw const STOP).addr() - (&raw const START).addr()) / size_of::<Entry>();
    // A function may have several copies, but this one names the same copy twice.
    let is_it = |&id: &u32| find(id).is_some_and(|found| std::ptr::fn_addr_eq(found, entry::<H> as Entry));
    (0..len as u32).find(is_it).expect("the entry was added above")
}

/// The handler with this id, if there is one.
#[inline]
pub(super) fn find(id: u32) -> Option<Entry> {
    // SAFETY: this runs no instruction. It adds an empty entry, so that the section exists in a program that sends nothing.
    unsafe {
        asm!(
            ".pushsection lamellae_handlers,\"awR\"",
            ".balign 8",
            ".quad 0",
            ".popsection",
            options(nomem, nostack, preserves_flags)
        )
    };
    let slot = (&raw const START).addr() + id as usize * size_of::<Entry>();
    if slot >= (&raw const STOP).addr() {
        return None;
    }
    // SAFETY: the linker put the section between the two symbols, it holds only entries, and nothing writes to it.
    unsafe { std::ptr::with_exposed_provenance::<Option<Entry>>(slot).read() }
}

/// Whether the executable can send any message whose type is not the library's own.
pub(crate) fn has_program_handlers() -> bool {
    // SAFETY: this runs no instruction. It adds an empty entry, as `find` does.
    unsafe {
        asm!(
            ".pushsection lamellae_names,\"awR\"",
            ".balign 8",
            ".quad 0",
            ".popsection",
            options(nomem, nostack, preserves_flags)
        )
    };
    let slots = ((&raw const NAMES_START).addr()..(&raw const NAMES_STOP).addr()).step_by(size_of::<usize>());
    // SAFETY: the linker put the section between the two symbols, it holds only such entries, and nothing writes to it.
    let read = |slot| unsafe { std::ptr::with_exposed_provenance::<Option<fn() -> &'static str>>(slot).read() };
    slots
        .filter_map(read)
        .any(|name| name().split_once('<').is_none_or(|(_, message)| !message.starts_with("lamellae::")))
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Constant<const N: u8>;

    impl<const N: u8> Handler for Constant<N> {
        fn handle(_: &Run<'_>) -> ThinResult<()> {
            Err(crate::Error::Decode(N.to_string()).into())
        }
    }

    #[test]
    fn assembly_and_portable_ids_name_the_same_handlers() {
        let address = |id| find(id).expect("an id is in the table") as usize;
        let assembly = [id::<Constant<1>>(), id::<Constant<2>>()].map(address);
        assert_eq!(assembly, [id_portably::<Constant<1>>(), id_portably::<Constant<2>>()].map(address));
        assert_ne!(assembly[0], assembly[1]);
    }
}
