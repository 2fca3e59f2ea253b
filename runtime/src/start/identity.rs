//! Telling one build of a program from another.

use std::ffi::{c_int, c_void};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::OnceLock;

/// A digest of the running binary: of its linker's build id or, without one, of its file. If this code is in a shared
/// library, it covers that too.
pub(super) fn build_identity() -> u64 {
    static IDENTITY: OnceLock<u64> = OnceLock::new();
    *IDENTITY.get_or_init(|| {
        let (mut hasher, mut ids) = (DefaultHasher::new(), build_ids().into_iter());
        ids.next().flatten().or_else(|| std::fs::read("/proc/self/exe").ok()).hash(&mut hasher);
        ids.next().hash(&mut hasher);
        hasher.finish()
    })
}

/// The build ids of the program, which the loader lists first, and of any other object that holds this code.
fn build_ids() -> Vec<Option<Vec<u8>>> {
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, found: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description with its program headers, and `found` is `build_ids`'s variable.
        let (base, headers, found) = unsafe {
            let headers = std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            ((*info).dlpi_addr as usize, headers, &mut *found.cast::<Vec<Option<Vec<u8>>>>())
        };
        let spans = |kind| {
            let of_kind = headers.iter().filter(move |header| header.p_type == kind);
            of_kind.map(move |header| (base + header.p_vaddr as usize, header.p_memsz as usize))
        };
        let here = (visit as *const ()).addr();
        let holds_this = spans(libc::PT_LOAD).any(|(start, len)| (start..start + len).contains(&here));
        if holds_this || found.is_empty() {
            found.push(spans(libc::PT_NOTE).find_map(|(start, len)| {
                // SAFETY: a note segment is mapped read-only for as long as its object is loaded.
                find_note(unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(start), len) })
            }));
        }
        holds_this.into()
    }

    let mut found = Vec::<Option<Vec<u8>>>::new();
    // SAFETY: `visit` has the callback's signature, and takes its last argument as what it is.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut found).cast()) };
    found
}

fn find_note(mut notes: &[u8]) -> Option<Vec<u8>> {
    const BUILD_ID: usize = 3;
    loop {
        let [name_len, len, kind] = crate::codec::take::<[u32; 3]>(&mut notes).ok()?.map(|field| field as usize);
        let (name, body) =
            (notes.split_off(..name_len.next_multiple_of(4))?, notes.split_off(..len.next_multiple_of(4))?);
        if kind == BUILD_ID && name == b"GNU\0" {
            return Some(body.to_vec());
        }
    }
}
