//! The executable's global and static variables, as symmetric memory.
//!
//! They are made shareable as the program is loaded, because no thread can be using them yet.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::{NonNull, null};
use std::sync::OnceLock;

use lamellae::raw::Shareable;
use lamellae::{Error, Result, World};

use crate::address::{Area, Place};
use crate::call::invalid;

/// What the executable's program headers say.
struct Executable {
    variables: Vec<Range<usize>>,
    /// Its code and constants, which are the same on every PE but for any addresses among them.
    constants: Vec<Range<usize>>,
    has_loader: bool,
}

impl Executable {
    fn read() -> Self {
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
        let page = unsafe {
            (libc::dl_iterate_phdr(Some(first), (&raw mut found).cast()), libc::sysconf(libc::_SC_PAGESIZE)).1
        };
        let ((base, headers), page) = (found, page as usize);
        let spans = |kind, is_writable| {
            let wanted =
                move |it: &&libc::Elf64_Phdr| it.p_type == kind && (it.p_flags & libc::PF_W != 0) == is_writable;
            headers
                .iter()
                .filter(wanted)
                .map(|it| base + it.p_vaddr as usize..base + (it.p_vaddr + it.p_memsz) as usize)
        };
        // The loader has made these pages read-only.
        let sealed = spans(libc::PT_GNU_RELRO, false).next().unwrap_or_default();
        let pages = |span: Range<usize>| {
            (if span.contains(&sealed.start) { sealed.end } else { span.start }) / page * page
                ..span.end.next_multiple_of(page)
        };
        Self {
            variables: spans(libc::PT_LOAD, true).map(pages).filter(|span| !span.is_empty()).collect(),
            constants: spans(libc::PT_LOAD, false).chain([sealed.clone()]).collect(),
            has_loader: spans(libc::PT_INTERP, false).next().is_some(),
        }
    }

    fn is_constant(&self, address: usize, len: usize) -> bool {
        self.constants.iter().any(|span| span.contains(&address) && len <= span.end - address)
    }

    /// Whether this library is part of it, or was loaded with it. One that `dlopen` is loading is not yet in its scope.
    fn has_library(&self) -> bool {
        // SAFETY: the program's own handle, and a C string.
        let is_in_scope =
            unsafe { !libc::dlsym(libc::dlopen(null(), libc::RTLD_LAZY), c"pshmem_init".as_ptr()).is_null() };
        is_in_scope || self.is_constant((lamellae_load as *const ()).addr(), 1)
    }

    fn share(&self) -> Result<Vec<(usize, Shareable)>> {
        if !self.has_loader {
            return invalid("the C library is part of the executable; link without `-static`");
        }
        if !self.has_library() {
            return invalid("the library was loaded by `dlopen`; link the executable with it");
        }
        let share = |span: &Range<usize>| {
            let first =
                NonNull::new(std::ptr::with_exposed_provenance_mut(span.start)).expect("nothing is loaded at 0");
            // SAFETY: the executable's data lasts as long as the process, and none of its code has run yet.
            unsafe { Shareable::new(NonNull::slice_from_raw_parts(first, span.len())) }.map(|pages| (span.start, pages))
        };
        self.variables.iter().map(share).collect()
    }
}

/// Each range of variables with its address, or why there are none.
static SHARED: OnceLock<Result<Vec<(usize, Shareable)>>> = OnceLock::new();

/// The library's constructor.
#[unsafe(no_mangle)]
extern "C" fn lamellae_load() {
    let _ = SHARED.set(Executable::read().share());
}

pub(crate) struct Statics {
    #[expect(clippy::vec_box, reason = "the table of addresses points to them")]
    variables: Vec<Box<Area>>,
    executable: Executable,
    /// Why the variables are not symmetric, if they are not. A program that uses only the heap can run even so.
    pub(crate) obstacle: Option<String>,
}

impl Statics {
    /// Collective.
    pub(crate) fn share(world: &World) -> Result<Self> {
        let shared = SHARED.get().cloned().unwrap_or_else(|| invalid("the library's constructor has not run"));
        let is_everywhere = world.all_reduce(shared.is_ok(), lamellae::And)?;
        let area = |(number, (start, pages))| {
            // SAFETY: the program has asked for its variables to be symmetric.
            Area::new(unsafe { world.region_over(pages) }?, start, number)
        };
        let areas = shared.and_then(|shared| match is_everywhere {
            true => (0..).zip(shared).map(area).collect(),
            false => invalid("another PE could not share its own"),
        });
        let (variables, obstacle) = match areas {
            Err(Error::InvalidArgument(cause)) => (Vec::new(), Some(cause)),
            areas => (areas?, None),
        };
        Ok(Self { variables, executable: Executable::read(), obstacle })
    }

    pub(crate) fn place(&self, address: usize, len: usize) -> Option<Place<'_>> {
        self.variables.iter().find_map(|area| area.place(address, len))
    }

    /// Whether a get of these bytes can read this PE's own.
    pub(crate) fn is_constant(&self, address: *const u8, len: usize) -> bool {
        self.executable.is_constant(address.addr(), len) && self.place(address.addr(), len).is_none()
    }

    /// How many areas they take.
    pub(crate) fn areas(&self) -> u64 {
        self.variables.len() as u64
    }
}
