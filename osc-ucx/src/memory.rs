//! The memory that this rank exposes in a window.

use std::collections::BTreeMap;
use std::ops::Range;

use tandem_common_ucx::gpu::{Access, Gpu};
use tandem_common_ucx::{Buffer, Channel, Process, Registration};

use crate::action::Action;
use crate::control::Control;
use crate::error::{Error, Result};

/// The attached regions of a dynamic window.
#[derive(Default)]
pub(crate) struct Regions {
    /// The end of each region that is not empty, by its start.
    ends: BTreeMap<usize, usize>,
    empty_starts: Vec<usize>,
}

impl Regions {
    pub fn attach(&mut self, start: usize, len: usize) -> Result<()> {
        let end = start.checked_add(len).ok_or(Error::Attach { start, len })?;
        match self.ends.range(..end).next_back() {
            _ if len == 0 => self.empty_starts.push(start),
            Some((_, &previous_end)) if previous_end > start => return Err(Error::Attach { start, len }),
            _ => _ = self.ends.insert(start, end),
        }
        Ok(())
    }

    pub fn detach(&mut self, start: usize) -> Result<()> {
        match self.empty_starts.iter().position(|&empty_start| empty_start == start) {
            Some(index) => _ = self.empty_starts.swap_remove(index),
            None => _ = self.ends.remove(&start).ok_or(Error::Detach { start })?,
        }
        Ok(())
    }

    /// Whether adjacent regions cover the range.
    fn contains(&self, Range { mut start, end }: Range<usize>) -> bool {
        while start < end {
            match self.ends.range(..=start).next_back() {
                Some((_, &region_end)) if region_end > start => start = region_end,
                _ => return false,
            }
        }
        true
    }

    /// The gaps of a layout need not be attached.
    fn contains_blocks(&self, buffer: &Buffer) -> bool {
        let (Some(layout), (base, offset)) = (buffer.layout(), buffer.base_and_offset()) else { return false };
        let mut is_contained = true;
        layout.plan().for_each_strided(offset, buffer.len(), |group| {
            let mut starts = group.offsets().map(|offset| base.addr().wrapping_add_signed(offset));
            is_contained = is_contained && starts.all(|start| self.contains(start..start + group.len));
        });
        is_contained
    }
}

pub(crate) struct Memory {
    /// Null in a dynamic window, whose offsets are addresses.
    pub base: *mut u8,
    pub len: usize,
    pub regions: Option<Regions>,
    /// Whether any of it is, or has been, device memory.
    pub has_device_memory: bool,
    /// The window keeps it alive.
    pub control: *const Control,
    /// `Some(None)` if the NIC cannot access the memory.
    pub registration: Option<Option<Registration>>,
}

impl Memory {
    #[inline(always)]
    pub fn control(&self) -> &Control {
        // SAFETY: the window removes its memory from the service before it frees the control block.
        unsafe { &*self.control }
    }

    /// Whether the window contains `target`, a buffer that is not empty and whose addresses are offsets.
    #[inline(always)]
    pub fn contains(&self, target: &Buffer) -> bool {
        target.get_bounds().is_some_and(|bounds| match &self.regions {
            None => bounds.end <= self.len,
            Some(regions) => regions.contains(bounds) || regions.contains_blocks(target),
        })
    }

    /// Converts the offsets of `target` to addresses.
    #[inline(always)]
    pub fn locate(&self, target: &Buffer) -> Buffer {
        target.offset_by(self.base.expose_provenance() as isize)
    }

    /// [`Action::run`] on a target whose addresses are offsets, and which may be in device memory.
    ///
    /// # Safety
    /// As for that function, and the window contains `target`. Only the program's threads access device memory.
    #[inline(always)]
    pub unsafe fn run(&self, process: &Process, action: Action, [operand, target, result]: [&Buffer; 3]) {
        let target = self.locate(target);
        // SAFETY: the caller guarantees the buffers.
        unsafe {
            match self.has_device_memory {
                false => action.run(process, self.control(), [operand, &target, result]),
                true => self.run_on_device(process, action, [*operand, target, *result]),
            }
        }
    }

    /// The channel's lock makes the load, the update and the store atomic.
    ///
    /// # Safety
    /// As for [`Self::run`], with the addresses of `target` resolved.
    #[cold]
    unsafe fn run_on_device(&self, process: &Process, action: Action, [operand, target, result]: [Buffer; 3]) {
        let access = match action {
            Action::Put => Access::Write,
            _ if action.is_read() => Access::Read,
            _ => Access::Update,
        };
        // SAFETY: the caller guarantees the buffers, and the staged target has the size of the original.
        unsafe {
            Gpu::with_host_buffers([(target, access)], |[target]| {
                action.run(process, self.control(), [&operand, &target, &result])
            })
        }
    }

    /// Registers the memory on first use, so that a window which no other host accesses pins none.
    pub fn get_packed_key(&mut self, channel: &mut Channel) -> Option<&[u8]> {
        // SAFETY: the program has exposed the memory until the window is freed, which deregisters it.
        let register = || unsafe { channel.register_memory(self.base, self.len) };
        Some(&self.registration.get_or_insert_with(register).as_ref()?.packed_key)
    }
}
