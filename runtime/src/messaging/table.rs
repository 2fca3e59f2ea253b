//! Handler ids, without registration.
//!
//! Each message type puts an entry for its sends, and one for its calls, in one linker section, if the program
//! makes any. The id is the index there. It is the same on every PE because they all run one binary, and no address ever
//! travels.

use std::any::{Any, type_name};
use std::arch::asm;

use lamellae_core::Pe;

use super::Spares;
use crate::Error;
use crate::error::ThinResult;

/// The records of one frame that are for one handler.
pub(crate) struct Run<'a> {
    /// The base's [context](crate::base::Base::context_for_handlers).
    pub(crate) context: &'a dyn Any,
    pub(crate) from: Pe,
    /// No messages follow in the frame.
    pub(crate) is_last: bool,
    pub(crate) has_workers: bool,
    pub(crate) count: u32,
    pub(crate) records: &'a [u8],
    pub(crate) spares: &'a Spares,
}

pub(crate) trait Handler {
    type Message;

    /// A panic that it lets through has no caller to go to, and ends the job.
    fn handle(run: &Run<'_>) -> ThinResult<()>;
}

#[repr(C)]
pub(super) struct Entry {
    pub(super) handle: fn(&Run<'_>) -> ThinResult<()>,
    /// The type of the message.
    pub(super) name: fn() -> &'static str,
}

/// Calls each of the first few handlers that it meets from an instruction of that one's own.
///
/// Many virtual machines predict only that an indirect call goes where it last went. Where types take turns it never does, and
/// the miss costs as much as a short handler.
#[derive(Default)]
pub(super) struct Dispatcher([Option<&'static Entry>; 4]);

impl Dispatcher {
    #[inline(always)]
    pub(super) fn call(&mut self, entry: &'static Entry, run: &Run<'_>) -> ThinResult<()> {
        macro_rules! sites {
            ($($site:literal)*) => {$(
                if std::ptr::eq(*self.0[$site].get_or_insert(entry), entry) {
                    let handled = (entry.handle)(run);
                    // SAFETY: it is a comment, which keeps the compiler from merging the calls.
                    unsafe { asm!(concat!("/* ", $site, " */"), options(nomem, nostack, preserves_flags)) };
                    return handled;
                }
            )*};
        }
        sites!(0 1 2 3);
        (entry.handle)(run)
    }
}

fn handle<H: Handler>(run: &Run<'_>) -> ThinResult<()> {
    H::handle(run)
}

unsafe extern "C" {
    #[link_name = "__start_lamellae_handlers"]
    safe static START: [usize; 0];
    #[link_name = "__stop_lamellae_handlers"]
    safe static STOP: [usize; 0];
}

/// Adds the [`Entry`] of a handler to the table, at the local label 2, and then runs some instructions.
macro_rules! add_entry {
    ($handler:ty, [$($instruction:literal),*], $($operands:tt)*) => {
        asm!(
            ".pushsection lamellae_handlers,\"awR\"", ".balign 8", "2: .quad {handle}, {name}", ".popsection",
            $($instruction,)*
            handle = sym handle::<$handler>, name = sym type_name::<<$handler as Handler>::Message>, $($operands)*
        )
    };
}

/// The id of `H`. Each place where this is inlined adds an entry, so a type may have several ids.
#[inline(always)]
pub(crate) fn id<H: Handler>() -> u32 {
    if cfg!(lamellae_portable) {
        return id_portably::<H>();
    }
    let slot: usize;
    // SAFETY: this adds a valid entry to the table, and only computes its address.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        add_entry!(H, ["lea {slot}, [rip + 2b]"], slot = out(reg) slot, options(pure, nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        add_entry!(
            H, ["adrp {slot}, 2b", "add {slot}, {slot}, :lo12:2b"],
            slot = out(reg) slot, options(pure, nomem, nostack, preserves_flags)
        );
    }
    (slot.wrapping_sub((&raw const START).addr()) / size_of::<Entry>()) as u32
}

/// [`id`] without any CPU's instructions: it adds the entry with assembler directives alone, and searches for it.
#[inline(never)]
fn id_portably<H: Handler>() -> u32 {
    // SAFETY: this runs no instruction. It adds a valid entry to the table.
    unsafe { add_entry!(H, [], options(nomem, nostack, preserves_flags)) };
    // A function may have several copies, but this one names the same copy twice. Handlers of the same code may share one.
    let is_it = |entry: &Entry| {
        std::ptr::fn_addr_eq(entry.handle, handle::<H> as fn(&Run<'_>) -> _)
            && (entry.name)() == type_name::<H::Message>()
    };
    entries().iter().position(is_it).expect("the entry was added above") as u32
}

/// The handler of no message.
struct Nobody;

impl Handler for Nobody {
    type Message = Self;

    fn handle(_: &Run<'_>) -> ThinResult<()> {
        Err(Error::Decode("a message names no handler".into()).into())
    }
}

/// Every handler, at its id.
#[inline]
pub(super) fn entries() -> &'static [Entry] {
    // SAFETY: this runs no instruction. It adds a valid entry, so that the section exists in a program that sends nothing.
    unsafe { add_entry!(Nobody, [], options(nomem, nostack, preserves_flags)) };
    let (start, stop) = ((&raw const START).addr(), (&raw const STOP).addr());
    // SAFETY: the linker put the section between the two symbols, it holds only entries, and nothing writes to it.
    unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(start), (stop - start) / size_of::<Entry>()) }
}

/// Whether the executable can send any message whose type is not the library's own.
pub(crate) fn has_program_handlers() -> bool {
    entries().iter().any(|entry| !(entry.name)().starts_with("lamellae::"))
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Constant<const N: u8>;

    impl<const N: u8> Handler for Constant<N> {
        type Message = Self;

        fn handle(_: &Run<'_>) -> ThinResult<()> {
            Err(Error::Decode(N.to_string()).into())
        }
    }

    #[test]
    fn assembly_and_portable_ids_name_the_same_handlers() {
        let address = |id| entries()[id as usize].handle as usize;
        let assembly = [id::<Constant<1>>(), id::<Constant<2>>()].map(address);
        assert_eq!(assembly, [id_portably::<Constant<1>>(), id_portably::<Constant<2>>()].map(address));
        assert_ne!(assembly[0], assembly[1]);
    }
}
