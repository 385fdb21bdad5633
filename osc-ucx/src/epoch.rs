//! The synchronization calls: fences, post-start-complete-wait, locks and flushes.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use tandem_common_ucx::Members;

use crate::control::{Control, LockKind, Ticket};
use crate::error::{Error, Result};
use crate::protocol::flags;
use crate::window::{Awaited, Epoch, Flush, Locked, Target, Window};

fn require(condition: bool, cause: &'static str) -> Result<()> {
    if condition { Ok(()) } else { Err(Error::Epoch(cause)) }
}

fn get_lock_kind(epoch: Epoch) -> Option<LockKind> {
    match epoch {
        Epoch::SharedLock => Some(LockKind::Shared),
        Epoch::ExclusiveLock => Some(LockKind::Exclusive),
        _ => None,
    }
}

impl Window {
    /// Fails unless an access epoch may begin. The locks of other targets do not prevent a lock.
    #[inline(always)]
    fn check_no_epoch(&self, allows_locks: bool) -> Result<()> {
        let is_free =
            matches!(self.epoch.get(), Epoch::None | Epoch::Fenced) && (allows_locks || self.lock_count.get() == 0);
        require(is_free, "an access epoch is open; expected it to be ended first")
    }

    /// `barrier` returns when all ranks of the window have entered it.
    pub fn fence(&self, starts_epoch: bool, barrier: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.epoch.get() != Epoch::Fence {
            self.check_no_epoch(false)?;
        }
        let has_commands = self.has_remote_targets && self.epoch.get() == Epoch::Fence;
        // The other ranks wait in the barrier even if an operation has failed.
        let result = if has_commands { self.flush_active_ranks(Flush::Remote) } else { Ok(()) };
        self.epoch.set(if starts_epoch { Epoch::Fenced } else { Epoch::None });
        fence(SeqCst);
        result.and(barrier())
    }

    /// Ends any epoch that the program has left open, and waits in `barrier` until no rank uses this one's memory.
    pub fn prepare_to_free(&self, barrier: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut result = match self.epoch.get() {
            Epoch::Start => self.complete(),
            epoch if epoch.is_passive() => self.unlock_all(),
            _ => self.flush_active_ranks(Flush::Remote),
        };
        for rank in (0..self.targets.len()).filter(|&rank| self.targets[rank].epoch.get().is_passive()) {
            result = result.and(self.unlock(rank));
        }
        result.and(barrier())
    }

    fn find_ranks<'w>(&'w self, group: &'w dyn Members) -> Result<impl Iterator<Item = usize> + 'w> {
        let ranks = self
            .ranks_by_name
            .get_or_init(|| (0..self.targets.len()).map(|rank| (self.group.name(rank), rank)).collect());
        let names = (0..group.count()).map(|index| group.name(index));
        names.clone().all(|name| ranks.contains_key(&name)).then(|| names.map(|name| ranks[&name])).ok_or(Error::Group)
    }

    /// With `is_unchecked`, the origins know of this call and get no message.
    pub fn post(&self, origins: &dyn Members, is_unchecked: bool) -> Result<()> {
        let ranks = self.find_ranks(origins)?;
        let begin = |Locked { state, .. }: Locked| {
            state.exposure_size.is_none().then(|| state.exposure_size = Some(origins.count()))
        };
        self.with_state(begin).ok_or(Error::Epoch("an exposure epoch is open; expected MPI_Win_wait first"))?;
        for rank in ranks.filter(|_| !is_unchecked) {
            if let Some((control, post_bit)) = self.find_post_slot(rank, self.rank) {
                control.record_post(post_bit);
                continue;
            }
            let peer = self.group.peer(rank);
            self.with_state(|Locked { channel, state, buffers, .. }| {
                let outbox = &mut state.get_session(rank, peer, self.targets[rank].id).0.executor.outbox;
                outbox.send(channel, buffers, flags::IS_REPLY | flags::POST);
            });
        }
        Ok(())
    }

    /// Where `target` records its posts for `origin`, unless it sends them. One of the two is this rank.
    #[inline]
    fn find_post_slot(&self, origin: usize, target: usize) -> Option<(&Control, u16)> {
        let post_bit = if origin == target { Some(0) } else { self.targets[target].post_bit };
        self.targets[origin].control().zip(post_bit)
    }

    /// Waits until each of `targets` has called [`Self::post`], unless `is_unchecked`.
    pub fn start_access(&self, targets: &dyn Members, is_unchecked: bool) -> Result<()> {
        let ranks = self.find_ranks(targets)?;
        self.check_no_epoch(false)?;
        self.epoch.set(Epoch::Start);
        for rank in ranks {
            match self.find_post_slot(self.rank, rank) {
                _ if is_unchecked => {}
                Some((control, post_bit)) => self.wait_until(Awaited::Post(rank), || control.take_post(post_bit))?,
                None => {
                    let take_post = || self.with_origin(rank, |origin, _, _, _| origin.replies.take_post());
                    self.wait_for_batches(Awaited::Post(rank), take_post)?;
                }
            }
            self.with_state(|Locked { state, .. }| state.access_ranks.push(rank));
            self.targets[rank].epoch.set(Epoch::Start);
        }
        Ok(())
    }

    pub fn complete(&self) -> Result<()> {
        require(self.epoch.get() == Epoch::Start, "no access epoch of MPI_Win_start is open")?;
        self.epoch.set(Epoch::None);
        self.flush_ranks(Flush::Complete, |state, add| {
            for rank in state.access_ranks.drain(..) {
                self.targets[rank].epoch.set(Epoch::None);
                self.targets[rank].control().map_or_else(|| add(rank), Control::record_completion);
            }
        })
    }

    /// Ends the exposure epoch if all its origins have completed, which it waits for if `is_blocking`.
    pub fn end_exposure(&self, is_blocking: bool) -> Result<bool> {
        const NO_EPOCH: Error = Error::Epoch("no exposure epoch of MPI_Win_post is open");
        let control = self.targets[self.rank].control().expect("a rank has its own control block");
        if is_blocking {
            // Taken before the wait, so that a second thread gets the error and does not wait for the same origins.
            let origin_count = self.with_state(|Locked { state, .. }| state.exposure_size.take()).ok_or(NO_EPOCH)?;
            return self.wait_until(Awaited::Completion, || control.take_completions(origin_count)).map(|()| true);
        }
        self.common_module.progress_for_test();
        self.with_state(|Locked { state, .. }| {
            state.exposure_size.ok_or(NO_EPOCH)?;
            Ok(state.exposure_size.take_if(|origin_count| control.take_completions(*origin_count)).is_some())
        })
    }

    /// The control block of `rank`, if this rank can take its lock without a command.
    #[inline(always)]
    fn find_control(&self, rank: usize) -> Option<&Control> {
        self.targets[rank].control().or_else(|| {
            let (slot, peer) = (self.targets[rank].control_slot?, self.group.peer(rank));
            // SAFETY: the window's communicator keeps the segment mapped, and the target keeps the slot until it is freed.
            Some(unsafe { &*Control::find_in_area(self.common_module.channel().find_shared_area(peer)?, slot) })
        })
    }

    /// Returns when the lock is held. With no `kind`, the program guarantees that it conflicts with no other.
    #[inline]
    pub fn lock(&self, rank: usize, kind: Option<LockKind>) -> Result<()> {
        let target = &self.targets[rank];
        self.check_no_epoch(true)?;
        require(target.epoch.get() == Epoch::None, "the target is locked already")?;
        self.epoch.set(Epoch::None);
        match (kind, self.find_control(rank)) {
            (None, _) => {}
            (Some(kind), Some(control)) => self.acquire(rank, control, kind)?,
            (Some(kind), None) => {
                self.with_origin(rank, |origin, _, _, _| origin.request_lock(kind));
                self.flush_rank(rank, Flush::Remote)?;
            }
        }
        target.epoch.set(match kind {
            None => Epoch::UncheckedLock,
            Some(LockKind::Shared) => Epoch::SharedLock,
            Some(LockKind::Exclusive) => Epoch::ExclusiveLock,
        });
        self.lock_count.add(1, self.common_module.threading());
        Ok(())
    }

    #[inline(always)]
    fn acquire(&self, rank: usize, control: &Control, kind: LockKind) -> Result<()> {
        let ticket = control.request_lock(kind);
        if control.is_granted(ticket) { Ok(()) } else { self.wait_for_lock(rank, control, ticket) }
    }

    /// An origin that took the lock by a command also releases it by one, which the target has to execute.
    #[inline(never)]
    fn wait_for_lock(&self, rank: usize, control: &Control, ticket: Ticket) -> Result<()> {
        let set_waiting = |is_waiting| {
            if self.targets[rank].control().is_none() {
                self.with_origin(rank, |origin, _, _, _| origin.awaits_lock_release = is_waiting);
            }
        };
        set_waiting(true);
        let result = self.wait_until(Awaited::Lock(rank), || control.is_granted(ticket));
        set_waiting(false);
        result
    }

    #[inline]
    pub fn unlock(&self, rank: usize) -> Result<()> {
        let (target, epoch) = (&self.targets[rank], self.targets[rank].epoch.get());
        require(epoch.is_passive(), "the target is not locked by MPI_Win_lock")?;
        let result = target.control().map_or_else(|| self.flush_rank(rank, Flush::Unlock), |_| Ok(()));
        target.epoch.set(Epoch::None);
        self.lock_count.add(u64::MAX, self.common_module.threading());
        if let Some(control) = self.find_control(rank) {
            get_lock_kind(epoch).map_or_else(|| fence(SeqCst), |kind| control.unlock(kind));
        }
        if target.control().is_some() {
            self.progress_at_intervals();
        }
        result
    }

    /// A target without a mapped lock is locked by the first operation on it, so the others get no message.
    pub fn lock_all(&self, is_unchecked: bool) -> Result<()> {
        self.check_no_epoch(false)?;
        for (rank, target) in self.targets.iter().enumerate().filter(|_| !is_unchecked) {
            target.control().map_or(Ok(()), |control| self.acquire(rank, control, LockKind::Shared))?;
        }
        self.epoch.set(if is_unchecked { Epoch::UncheckedLock } else { Epoch::SharedLock });
        Ok(())
    }

    pub fn unlock_all(&self) -> Result<()> {
        let epoch = self.epoch.get();
        require(epoch.is_passive(), "the window is not locked by MPI_Win_lock_all")?;
        let result = self.flush_ranks(Flush::Unlock, |state, add| {
            let origins =
                state.origins.iter().flatten().filter(|origin| origin.lock_ack.is_some() || !origin.is_idle());
            origins.for_each(|origin| add(origin.rank));
        });
        self.epoch.set(Epoch::None);
        fence(SeqCst);
        let controls = self.targets.iter().filter_map(Target::control).filter(|_| epoch == Epoch::SharedLock);
        controls.for_each(|control| control.unlock(LockKind::Shared));
        result
    }

    /// Completes the operations on `rank` at the origin, and unless `is_local` at the target.
    #[inline(always)]
    pub fn flush(&self, rank: usize, is_local: bool) -> Result<()> {
        let target = &self.targets[rank];
        require(self.epoch.get().is_passive() || target.epoch.get().is_passive(), "the target is not locked")?;
        if target.control().is_none() {
            return self.flush_rank(rank, if is_local { Flush::Local } else { Flush::Remote });
        }
        self.complete_direct_operations(is_local);
        Ok(())
    }

    /// [`Self::flush`] for all targets.
    #[inline]
    pub fn flush_all(&self, is_local: bool) -> Result<()> {
        require(self.epoch.get().is_passive() || self.lock_count.get() > 0, "no target is locked")?;
        if self.has_remote_targets {
            fence(SeqCst);
            return self.flush_active_ranks(if is_local { Flush::Local } else { Flush::Remote });
        }
        self.complete_direct_operations(is_local);
        Ok(())
    }

    #[inline(always)]
    fn complete_direct_operations(&self, is_local: bool) {
        if !is_local {
            fence(SeqCst);
        }
        self.progress_at_intervals();
    }
}
