//! Creates a window: allocates its memory, and exchanges what the ranks need to access each other's.

use std::num::NonZeroU64;
use std::sync::Arc;

use tandem_common_ucx::{Buffer, CommonModule, Group};
use tandem_shm::{FileKey, Mapping, create_file, map_private};

use crate::action::FindReduction;
use crate::control::{Control, POST_BIT_COUNT};
use crate::error::{Error, Result};
use crate::memory::{Memory, Regions};
use crate::service::{WindowState, Windows};
use crate::session::Exposure;
use crate::window::{Target, Window};

#[derive(Clone, Copy)]
pub enum Flavor {
    /// The program's memory.
    Created {
        base: *mut u8,
        size: usize,
    },
    /// New memory, which is shared within each node if possible.
    Allocated {
        size: usize,
        alignment: usize,
    },
    /// New memory that all ranks map. If they all ask for it, each rank's part is aligned instead of adjacent.
    Shared {
        size: usize,
        alignment: usize,
        is_noncontiguous: bool,
    },
    Dynamic,
}

/// Gathers the first buffer from all ranks of the group, into consecutive blocks of which the second is the first.
pub type Allgather<'a> = &'a dyn Fn(Buffer, Buffer) -> tandem_common_ucx::Result<()>;

/// What each rank tells the others. It has no padding.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Description {
    /// The address of the rank's memory in its own process.
    base: usize,
    size: usize,
    /// Equal for ranks that can share memory.
    node: Option<NonZeroU64>,
    id: u32,
    displacement_unit: u32,
    is_on_device: u16,
    has_failed: u16,
    /// One more than the slot of the rank's control block in its segment, or zero.
    control_slot: u32,
    /// The offset of the rank's memory in its node's mapping.
    offset: usize,
}

/// A node's memory for one window: the control blocks of its ranks, and then their parts.
struct Allocation {
    mapping: Mapping,
    node_ranks: Vec<usize>,
    /// That of this rank's part.
    offset: usize,
    is_noncontiguous: bool,
}

/// The one-sided component. It must be attached to a common module once, before any peer can send.
pub struct Osc {
    common_module: Arc<CommonModule>,
    find_reduction: FindReduction,
}

struct Creation<'a> {
    osc: &'a Osc,
    group: &'a Arc<Group>,
    rank: usize,
    allgather: Allgather<'a>,
}

impl Osc {
    pub fn attach(common_module: Arc<CommonModule>, find_reduction: FindReduction) -> Self {
        // SAFETY: the service has no thread-local state, and passes on each message once.
        unsafe { common_module.channel().attach_service(Windows::default()) };
        Self { common_module, find_reduction }
    }

    /// Creates a window, collectively over `group`, in which this process has `rank`. It fails on all ranks or none.
    ///
    /// # Safety
    /// Any rank may access the memory of [`Flavor::Created`] until the window is dropped. The common module is open.
    pub unsafe fn create_window(
        &self,
        (group, rank): (&Arc<Group>, usize),
        flavor: Flavor,
        displacement_unit: u32,
        allgather: Allgather,
    ) -> Result<Window> {
        let (creation, node) = (Creation { osc: self, group, rank, allgather }, self.common_module.shared_memory_key());
        let local = Description { node, displacement_unit, ..Default::default() };
        match flavor {
            Flavor::Dynamic => {
                creation.finish(Description { size: usize::MAX, ..local }, None, Some(Regions::default()))
            }
            Flavor::Created { base, size } => {
                let gpu = self
                    .common_module
                    .gpu()
                    .filter(|gpu| size > 0 && gpu.is_device_buffer(&Buffer::contiguous(base, size)));
                let (base, is_on_device) = (base.expose_provenance(), gpu.is_some().into());
                creation.finish(Description { base, size, is_on_device, ..local }, None, None)
            }
            Flavor::Shared { size, alignment, is_noncontiguous } => {
                let allocation = creation.allocate(size, Some(NonZeroU64::MIN), alignment, is_noncontiguous);
                creation.finish_allocation(Description { size, ..local }, allocation?.map_err(Error::Shared))
            }
            Flavor::Allocated { size, alignment } => {
                let allocate = |node| {
                    let allocation = creation.allocate(size, node, alignment, true)?;
                    creation.finish_allocation(Description { size, ..local }, allocation.map_err(Error::Memory))
                };
                allocate(node).or_else(|error| match error {
                    Error::Memory(cause) => allocate(None).inspect(|_| {
                        self.common_module.record_fallback(format!("a window is not in shared memory: {cause}"))
                    }),
                    _ => Err(error),
                })
            }
        }
    }

    fn with_windows<T>(&self, access: impl FnOnce(&mut Windows) -> T) -> T {
        // SAFETY: `attach` has attached the service.
        unsafe { self.common_module.channel().with_service(|windows, _| access(windows)) }
    }
}

impl Creation<'_> {
    /// `T` has no padding.
    fn allgather<T: Copy + Default>(&self, mut local: T) -> Result<Vec<T>> {
        let mut all = vec![T::default(); self.group.size()];
        let [local_block, first_block] =
            [&raw mut local, all.as_mut_ptr()].map(|start| Buffer::contiguous(start.cast(), size_of::<T>()));
        (self.allgather)(local_block, first_block)?;
        Ok(all)
    }

    /// Maps one file for all ranks that pass the same `node`. It stays open until `finish_allocation` has returned.
    /// The inner error is this rank's alone.
    fn allocate(
        &self,
        size: usize,
        node: Option<NonZeroU64>,
        alignment: usize,
        is_noncontiguous: bool,
    ) -> Result<Result<(Allocation, Option<std::fs::File>), String>> {
        let (page_size, node) = (rustix::param::page_size(), node.map_or(0, |node| node.get() as usize));
        // A mapping is aligned only to a page.
        let padding = if page_size.is_multiple_of(alignment) { 0 } else { alignment };
        let all = self.allgather([node, size, padding, is_noncontiguous.into()])?;
        let node_ranks: Vec<_> =
            (0..all.len()).filter(|&rank| rank == self.rank || node != 0 && all[rank][0] == node).collect();
        let is_noncontiguous = all.iter().all(|values| values[3] != 0);
        // Saturation makes the mapping fail.
        let round_up = |len: usize| len.checked_next_multiple_of(page_size).unwrap_or(usize::MAX);
        let (mut len, mut offset) = (round_up(node_ranks.len() * size_of::<Control>()), 0);
        for &rank in &node_ranks {
            let [_, size, padding, _] = all[rank];
            offset = if rank == self.rank { len } else { offset };
            len = len.saturating_add(if is_noncontiguous { round_up(size.saturating_add(padding)) } else { size });
        }
        let file = (node_ranks.len() > 1 && node_ranks[0] == self.rank).then(|| create_file(len)).transpose();
        let keys = self.allgather::<FileKey>(file.iter().flatten().next().map(|(_, key)| *key).unwrap_or_default())?;
        let allocation = file.and_then(|file| {
            let mapping = if node_ranks.len() == 1 { map_private(len) } else { keys[node_ranks[0]].map() }?;
            let address = mapping.as_ptr().addr() + offset;
            offset += if is_noncontiguous { address.next_multiple_of(alignment) - address } else { 0 };
            Ok((Allocation { mapping, node_ranks, offset, is_noncontiguous }, file.map(|(file, _)| file)))
        });
        Ok(allocation.map_err(|cause| format!("{len} bytes for this node: {cause}")))
    }

    fn finish_allocation(
        &self,
        local: Description,
        allocation: Result<(Allocation, Option<std::fs::File>)>,
    ) -> Result<Window> {
        match allocation {
            Ok((allocation, _file)) => {
                let (offset, start) = (allocation.offset, allocation.mapping.as_mut_ptr().expose_provenance());
                self.finish(Description { base: start + offset, offset, ..local }, Some(allocation), None)
            }
            Err(error) => self.allgather(Description { has_failed: 1, ..local }).and(Err(error)),
        }
    }

    /// The window can execute commands before the last exchange, after which another rank may send some at once.
    fn finish(
        &self,
        mut local: Description,
        allocation: Option<Allocation>,
        regions: Option<Regions>,
    ) -> Result<Window> {
        let (common_module, private_control) = (&self.osc.common_module, Box::<Control>::default());
        let find_node_index = |rank| allocation.as_ref()?.node_ranks.binary_search(&rank).ok();
        let find_shared_control =
            |rank| Some(allocation.as_ref()?.mapping.as_ptr().cast::<Control>().wrapping_add(find_node_index(rank)?));
        // In the segment, the ranks of this node can take the lock while this one is outside MPI.
        let area = allocation
            .is_none()
            .then(|| self.group.peer(self.rank))
            .and_then(|peer| common_module.channel().find_shared_area(peer));
        let slot = area.and_then(|_| self.osc.with_windows(Windows::allocate_control_slot));
        let segment_control = area.zip(slot).map(|(area, slot)| Control::find_in_area(area, slot));
        // SAFETY: the slot is in this process's segment.
        segment_control.inspect(|&control| unsafe { (*control).reset() });
        let control = find_shared_control(self.rank).or(segment_control).unwrap_or(&*private_control);
        let is_dynamic = regions.is_some();
        local.control_slot = slot.map_or(0, |slot| u32::from(slot) + 1);
        let (base, has_device_memory) = (std::ptr::with_exposed_provenance_mut(local.base), local.is_on_device != 0);
        let memory = Memory { base, len: local.size, regions, has_device_memory, control, registration: None };
        let exposure = Exposure { memory, find_reduction: self.osc.find_reduction };
        let counts = self.osc.with_windows(|windows| {
            local.id = windows.table.insert(|id| WindowState::new(id, (self.rank as u32, self.group.size()), exposure));
            windows.unlocked.clone()
        });
        let all = self.allgather(local).and_then(|all| match all.iter().position(|other| other.has_failed != 0) {
            Some(rank) => Err(Error::Memory(format!("rank {rank} could not map its memory"))),
            None => Ok(all),
        });
        let all = all.inspect_err(|_| drop(self.osc.with_windows(|windows| windows.remove(local.id, slot))))?;
        let make_target = |(rank, description): (usize, &Description)| {
            let Description { base, size, id, displacement_unit, offset, .. } = *description;
            let control = find_shared_control(rank).or((rank == self.rank).then_some(control));
            let mapping = allocation.as_ref().filter(|_| control.is_some()).map(|allocation| &allocation.mapping);
            // As in Open MPI, an empty part has an address only if it is adjacent to the others.
            let has_address = size > 0 || allocation.as_ref().is_none_or(|allocation| !allocation.is_noncontiguous);
            let is_on_device = description.is_on_device != 0;
            Target {
                base: if has_address { mapping.map_or(base, |mapping| mapping.as_ptr().addr() + offset) } else { 0 },
                size,
                control: control.unwrap_or_default(),
                displacement_unit,
                id,
                is_mapped: control.is_some() && !is_dynamic && !is_on_device,
                is_on_device,
                control_slot: description
                    .control_slot
                    .checked_sub(1)
                    .filter(|_| description.node == local.node)
                    .map(|slot| slot as u8),
                post_bit: find_node_index(rank)
                    .and_then(|index| (index + 1).try_into().ok())
                    .filter(|&bit| bit < POST_BIT_COUNT),
                epoch: Default::default(),
            }
        };
        let targets: Box<[_]> = all.iter().enumerate().map(make_target).collect();
        let spans_nodes = all.len() > 1 && all.iter().any(|other| other.node.is_none() || other.node != local.node);
        common_module.channel().add_network_clients(spans_nodes.into());
        let (epoch, lock_count, ranks_by_name, call_count) = Default::default();
        Ok(Window {
            common_module: common_module.clone(),
            group: self.group.clone(),
            rank: self.rank,
            id: local.id,
            is_dynamic,
            has_remote_targets: targets.iter().any(|target| target.control.is_null()),
            targets,
            spans_nodes,
            epoch,
            lock_count,
            ranks_by_name,
            counts,
            call_count,
            _storage: (allocation.map(|allocation| allocation.mapping), private_control),
        })
    }
}
