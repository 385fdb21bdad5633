//! Pools of pinned and device staging memory, each with a size limit.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::Mutex;

use crate::driver::IpcHandle;
use crate::error::Result;

/// The limit for each of the two pools of a context.
const MAX_POOL_BYTES: usize = 512 << 20;
const MIN_BLOCK_BYTES: usize = 4 << 10;

#[derive(Clone, Copy, Default)]
struct Block {
    address: usize,
    capacity: usize,
    ipc_handle: Option<IpcHandle>,
}

#[derive(Default)]
pub struct Pool(Mutex<PoolState>);

#[derive(Default)]
struct PoolState {
    /// By capacity.
    free_blocks: BTreeMap<usize, Vec<Block>>,
    allocated_bytes: usize,
}

impl Pool {
    /// Returns a block of at least `len` bytes, or `None` if the pool cannot grow. `allocate` gets a capacity.
    pub fn acquire(
        &'static self,
        len: usize,
        allocate: impl FnOnce(&mut *mut u8, usize) -> Result<()>,
    ) -> Option<Memory> {
        let len = len.max(MIN_BLOCK_BYTES);
        let capacity = len.next_multiple_of(len.next_power_of_two() / 4);
        let mut state = self.0.lock().unwrap();
        let PoolState { free_blocks, allocated_bytes } = &mut *state;
        let mut pop_up_to = |limit| free_blocks.range_mut(capacity..=limit).find_map(|(_, blocks)| blocks.pop());
        let block = pop_up_to(capacity.saturating_mul(2))
            .or_else(|| {
                let mut address = ptr::null_mut();
                (capacity <= MAX_POOL_BYTES - *allocated_bytes && allocate(&mut address, capacity).is_ok()).then(|| {
                    *allocated_bytes += capacity;
                    Block { address: address.expose_provenance(), capacity, ipc_handle: None }
                })
            })
            .or_else(|| pop_up_to(usize::MAX))?;
        Some(Memory { block, owner: Owner::Pool(self) })
    }
}

/// The location of packed bytes.
#[derive(Clone, Copy)]
pub struct Packed {
    pub address: *mut u8,
}

impl Packed {
    pub fn new(address: *mut u8) -> Self {
        Self { address }
    }

    pub fn skip(self, len: usize) -> Self {
        Self { address: self.address.wrapping_add(len) }
    }
}

enum Owner {
    Pool(&'static Pool),
    Heap { _storage: Vec<u8> },
}

/// A staging buffer. It returns to its pool when dropped.
pub struct Memory {
    block: Block,
    owner: Owner,
}

impl Memory {
    pub(crate) fn allocate_pageable(len: usize) -> Self {
        let mut storage = Vec::<u8>::with_capacity(len);
        let block = Block { address: storage.as_mut_ptr().expose_provenance(), capacity: len, ipc_handle: None };
        Self { block, owner: Owner::Heap { _storage: storage } }
    }

    pub fn start(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.block.address)
    }

    pub fn as_packed(&self) -> Packed {
        Packed { address: self.start() }
    }

    /// `None` unless the block has been exported.
    pub fn ipc_handle(&self) -> Option<IpcHandle> {
        self.block.ipc_handle
    }

    /// Gives the block an IPC handle, unless it has one. `create_handle` gets the block's address.
    pub(crate) fn export(&mut self, create_handle: impl FnOnce(*mut u8) -> Result<IpcHandle>) -> Result<()> {
        if self.block.ipc_handle.is_none() {
            self.block.ipc_handle = Some(create_handle(self.start())?);
        }
        Ok(())
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Owner::Pool(pool) = self.owner {
            pool.0.lock().unwrap().free_blocks.entry(self.block.capacity).or_default().push(self.block);
        }
    }
}
