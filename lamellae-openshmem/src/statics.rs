//! The executable's global and static variables, as symmetric memory.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::NonNull;

use lamellae::{Result, World};

use crate::address::{Area, Place};
use crate::call::invalid;

pub(crate) struct Statics {
    #[expect(clippy::vec_box, reason = "the table of addresses points to them")]
    variables: Vec<Box<Area>>,
    /// Where the executable's constants are. They are the same on every PE.
    constants: Vec<Range<usize>>,
}

/// The executable's program headers, and where it was loaded.
fn executable() -> (usize, Vec<libc::Elf64_Phdr>) {
    unsafe extern "C" fn first(info: *mut libc::dl_phdr_info, _: usize, found: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, and `found` is the variable below.
        unsafe {
            let headers = std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            *found.cast() = ((*info).dlpi_addr as usize, headers.to_vec());
        }
        1
    }

    let mut found: (usize, Vec<libc::Elf64_Phdr>) = (0, Vec::new());
    // SAFETY: `first` has the callback's signature, and takes its last argument as what it is.
    unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut found).cast()) };
    found
}

impl Statics {
    /// Collective.
    pub(crate) fn share(world: &World) -> Result<Self> {
        // SAFETY: it has no conditions.
        let ((base, headers), page) = (executable(), unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize);
        let of_type = |kind| headers.iter().filter(move |header| header.p_type == kind);
        let span = |header: &libc::Elf64_Phdr| {
            base + header.p_vaddr as usize..base + (header.p_vaddr + header.p_memsz) as usize
        };
        if of_type(libc::PT_INTERP).next().is_none() {
            return invalid(
                "the C library is part of this executable, so its state would be shared; link without `-static`",
            );
        }
        // The loader has made these pages read-only.
        let sealed = of_type(libc::PT_GNU_RELRO).map(span).next().unwrap_or_default();
        let (mut variables, mut constants) = (Vec::new(), Vec::new());
        for header in of_type(libc::PT_LOAD) {
            let Range { start, end } = span(header);
            if header.p_flags & libc::PF_W == 0 {
                constants.push(start..end);
                continue;
            }
            let start = if (start..end).contains(&sealed.start) { sealed.end } else { start } / page * page;
            let len = end.next_multiple_of(page).saturating_sub(start);
            if let Some(first) = NonNull::new(std::ptr::with_exposed_provenance_mut(start)).filter(|_| len > 0) {
                // SAFETY: the executable's data lasts as long as the process, and the program has asked for it to be symmetric.
                let region = unsafe { world.region_over(NonNull::slice_from_raw_parts(first, len)) }?;
                variables.push(Area::new(region, start, variables.len() as u64)?);
            }
        }
        Ok(Self { variables, constants })
    }

    pub(crate) fn place(&self, address: usize, len: usize) -> Option<Place<'_>> {
        self.variables.iter().find_map(|area| area.place(address, len))
    }

    /// Whether a get of these bytes can read this PE's own.
    pub(crate) fn is_constant(&self, address: *const u8, len: usize) -> bool {
        self.constants.iter().any(|span| span.contains(&address.addr()) && len <= span.end - address.addr())
    }

    /// How many areas they take.
    pub(crate) fn areas(&self) -> u64 {
        self.variables.len() as u64
    }
}
