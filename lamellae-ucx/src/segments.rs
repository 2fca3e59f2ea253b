//! This PE's segments.

use std::ptr::{NonNull, null_mut};
use std::rc::Rc;

use lamellae_core::{Error, Mapping, Pe, Result, Segment, SegmentTable};

use crate::ffi::*;
use crate::key::Key;
use crate::peers::Peers;
use crate::worker::Context;

/// Memory that UCX has registered, and perhaps allocated.
pub(crate) struct Registration {
    context: Rc<Context>,
    handle: ucp_mem_h,
    base: NonNull<u8>,
    len: usize,
}

impl Registration {
    /// # Safety
    /// The memory at `base`, if that is given, must outlive the registration.
    unsafe fn new(context: &Rc<Context>, base: Option<NonNull<u8>>, len: usize) -> Result<Self> {
        let fields = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS;
        let parameters = ucp_mem_map_params_t {
            field_mask: (fields | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE).into(),
            address: base.map_or(null_mut(), |base| base.as_ptr().cast()),
            length: len,
            flags: if base.is_some() { 0 } else { UCP_MEM_MAP_ALLOCATE },
            memory_type: UCS_MEMORY_TYPE_HOST,
            ..Default::default()
        };
        let mut handle = null_mut();
        // SAFETY: the caller's promise.
        let status = unsafe { context.ucp.ucp_mem_map(context.handle, &parameters, &mut handle) };
        if status != UCS_OK {
            let detail = format!("UCX cannot register it: {}; ask for less, or raise `ulimit -l`", explain(status));
            return Err(Error::OutOfMemory { requested: len, detail });
        }
        let mut it = Self { context: context.clone(), handle, base: base.unwrap_or(NonNull::dangling()), len };
        if base.is_none() {
            let mut found = ucp_mem_attr_t { field_mask: UCP_MEM_ATTR_FIELD_ADDRESS.into(), ..Default::default() };
            // SAFETY: the handle is alive.
            check("ucp_mem_query", unsafe { context.ucp.ucp_mem_query(handle, &mut found) })?;
            it.base = NonNull::new(found.address.cast()).ok_or_else(|| failure("ucp_mem_map gave no address"))?;
        }
        Ok(it)
    }

    fn pack(&self) -> Result<Vec<u8>> {
        let (ucp, mut buffer, mut len) = (self.context.ucp, null_mut(), 0);
        // SAFETY: the handle is alive, and the buffer has `len` bytes until it is released.
        unsafe {
            check("ucp_rkey_pack", ucp.ucp_rkey_pack(self.context.handle, self.handle, &mut buffer, &mut len))?;
            let packed = std::slice::from_raw_parts(buffer.cast(), len).to_vec();
            ucp.ucp_rkey_buffer_release(buffer);
            Ok(packed)
        }
    }

    fn address(&self) -> u64 {
        self.base.as_ptr().expose_provenance() as u64
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: nobody uses the segment any more. The second call only drops the range from UCX's caches, which would
        // otherwise keep its old pages if the owner gives them up in a way that UCX does not see.
        unsafe {
            self.context.ucp.ucp_mem_unmap(self.context.handle, self.handle);
            self.context.ucp.ucm_vm_munmap(self.base.as_ptr().cast(), self.len);
        }
    }
}

pub(crate) struct Segments {
    /// A registration ends before its mapping does.
    pub(crate) table: SegmentTable<(Registration, Option<Mapping>)>,
    context: Rc<Context>,
    me: Pe,
    serial: u64,
    /// Whether created segments are of memory that neighbours can map. Either all are or none is, so the first decides.
    shared: Option<bool>,
    /// The user has chosen how UCX allocates, so its memory may have been used before.
    must_zero: bool,
}

impl Segments {
    pub(crate) fn new(context: Rc<Context>, me: Pe, has_neighbours: bool, must_zero: bool) -> Self {
        let shared = (!has_neighbours).then_some(false);
        Self { table: SegmentTable::default(), context, me, serial: 0, shared, must_zero }
    }

    pub(crate) fn create(&mut self, len: usize, peers: &mut Peers) -> Result<Segment> {
        // Even where it is not used, this explains a size that cannot be had better than UCX does.
        let mapping = Mapping::new(len)?;
        let len = mapping.size();
        if self.shared == Some(false) {
            return self.adopt(mapping);
        }
        drop(mapping);
        // SAFETY: UCX allocates the memory.
        let memory = unsafe { Registration::new(&self.context, None, len) }?;
        let shared = peers.unpack(self.me, &memory.pack()?).is_ok_and(|key| key.pointer(memory.address()).is_some());
        match (shared, *self.shared.get_or_insert(shared)) {
            (true, _) => {
                if self.must_zero {
                    // SAFETY: it has this length, and nobody else knows of it.
                    unsafe { memory.base.write_bytes(0, len) };
                }
                self.insert(memory, None, true)
            }
            (false, false) => {
                drop(memory);
                self.create(len, peers)
            }
            (false, true) => {
                let detail = "UCX has no more shared memory; raise the limits that `ipcs -l` shows, or `ulimit -v`";
                Err(Error::OutOfMemory { requested: len, detail: detail.into() })
            }
        }
    }

    /// Makes a segment that neighbours cannot map.
    pub(crate) fn adopt(&mut self, mapping: Mapping) -> Result<Segment> {
        // SAFETY: the table keeps the mapping.
        let memory = unsafe { Registration::new(&self.context, Some(mapping.base()), mapping.size()) }?;
        self.insert(memory, Some(mapping), false)
    }

    /// # Safety
    /// The memory must stay valid until the segment is destroyed.
    pub(crate) unsafe fn register(&mut self, base: NonNull<u8>, len: usize) -> Result<Segment> {
        // SAFETY: the caller's promise.
        self.insert(unsafe { Registration::new(&self.context, Some(base), len) }?, None, false)
    }

    fn insert(&mut self, memory: Registration, mapping: Option<Mapping>, shared: bool) -> Result<Segment> {
        self.serial += 1;
        let (owner, serial, base, len) = (self.me, self.serial, memory.address(), memory.len as u64);
        let key = Key { owner, serial, base, len, shared, packed: &memory.pack()? }.encode();
        Ok(self.table.insert(memory.base, memory.len, key, (memory, mapping)))
    }
}
