//! A nonblocking or persistent collective. Its schedule is stored in pooled memory and resumed by the channel.
//!
//! A suspended schedule awaits exactly one request, whose completion callback resumes it. A task therefore needs no
//! lock, and suspended tasks add no cost to progress.

mod host_path;
mod staged;

use std::mem::{ManuallyDrop, MaybeUninit};
use std::pin::{Pin, pin};
use std::ptr::NonNull;
use std::task::{Context, Waker};

use tandem_common_ucx::{CommonModule, Request, Result, Retained, Scratch, is_background_thread};

use self::host_path::HostPath;
use crate::lane::Lane;
use crate::link::{CollectiveState, LocalLink};
use crate::segment::run_on_lane;
use crate::{Algorithm, Collective, Communicator, Sequence};

/// Notifies `owner` that a task has completed. It is called from progress with no lock held.
pub type CompletionCallback = unsafe fn(owner: *mut ());

/// The part of a task that does not depend on its collective's type.
struct TaskHeader {
    state: CollectiveState<'static>,
    communicator: &'static Communicator,
    /// `None` if the schedule records its own statistics, since it finds its path as it runs.
    algorithm: Option<Algorithm>,
    on_complete: CompletionCallback,
    owner: *mut (),
    /// Whether the schedule calls neither the runtime's operators nor a GPU driver.
    may_run_in_background: bool,
    /// The lane that the task has leased, unless it shares that with other collectives.
    persistent_lane: Option<&'static Lane>,
    attempt: unsafe fn(*mut TaskHeader, &Lane) -> bool,
    /// Creates a new schedule.
    begin: unsafe fn(*mut TaskHeader),
    /// Polls the schedule. If it has completed, drops it and returns true.
    poll: unsafe fn(*mut TaskHeader) -> bool,
    destroy: unsafe fn(*mut TaskHeader),
}

impl TaskHeader {
    #[inline(always)]
    fn record_start(&self, collective: &impl Collective) {
        match self.algorithm {
            Some(algorithm) => self.communicator.record_call_and_statistics(collective, self.state.tag, algorithm),
            None => self.communicator.record_call(collective, self.state.tag),
        }
    }
}

#[repr(C)]
struct TaskStorage<C: 'static, M, F> {
    head: TaskHeader,
    collective: C,
    make_schedule: M,
    schedule: MaybeUninit<F>,
    layouts: RetainedLayouts,
    memory: ManuallyDrop<Scratch<'static>>,
}

/// References to a collective's layouts. Most collectives have at most three, which need no allocation.
#[derive(Default)]
struct RetainedLayouts {
    inline: [Option<Retained>; 3],
    overflow: Vec<Retained>,
}

impl RetainedLayouts {
    #[inline]
    fn retain_layouts(&mut self, collective: &impl Collective, common_module: &CommonModule) {
        let mut store = |layout| match self.inline.iter_mut().find(|slot| slot.is_none()) {
            Some(slot) => *slot = Some(layout),
            None => self.overflow.push(layout),
        };
        collective.for_each_buffer(|buffer| buffer.retain(common_module.threading()).into_iter().for_each(&mut store));
        if let Some(reduction) = collective.reduction() {
            store(Retained::new(reduction.element, common_module.threading()));
        }
    }
}

impl<C, M, F> TaskStorage<C, M, F>
where
    C: Collective + 'static,
    M: Fn(&'static C, &'static CollectiveState<'static>) -> F,
    F: Future<Output = ()>,
{
    /// # Safety
    /// `head` points to an idle `Self` that has leased `lane`, and its buffers are valid.
    unsafe fn attempt(head: *mut TaskHeader, lane: &Lane) -> bool {
        // SAFETY: the caller's guarantees are those of the dereferences and of the call.
        unsafe {
            let (collective, head) = (&(*head.cast::<Self>()).collective, &*head);
            head.communicator.attempt_persistent(collective, lane, head.state.tag)
        }
    }

    /// # Safety
    /// `head` points to a `Self` whose `schedule` is uninitialized.
    unsafe fn begin(head: *mut TaskHeader) {
        let this = head.cast::<Self>();
        // SAFETY: the storage never moves, and outlives the schedule that borrows from it.
        unsafe {
            let (collective, head) = (&(*this).collective, &(*this).head);
            head.record_start(collective);
            (&raw mut (*this).schedule).cast::<F>().write(((*this).make_schedule)(collective, &head.state));
        }
    }

    /// # Safety
    /// `head` points to a `Self` whose `schedule` is initialized.
    unsafe fn poll(head: *mut TaskHeader) -> bool {
        // SAFETY: the schedule never moves, and is not accessed after it has completed.
        unsafe {
            let schedule = (&raw mut (*head.cast::<Self>()).schedule).cast::<F>();
            let is_complete =
                Pin::new_unchecked(&mut *schedule).poll(&mut Context::from_waker(Waker::noop())).is_ready();
            if is_complete {
                schedule.drop_in_place();
            }
            is_complete
        }
    }

    /// # Safety
    /// `head` points to a `Self` whose `schedule` is uninitialized, and is not used again.
    unsafe fn destroy(head: *mut TaskHeader) {
        let this = head.cast::<Self>();
        // SAFETY: `_memory` returns the allocation to the pool only after its contents have been dropped.
        unsafe {
            let _memory = ManuallyDrop::take(&mut (*this).memory);
            this.drop_in_place();
        }
    }
}

/// A collective that can be started, repeatedly if it is persistent. It may be dropped only while it is idle.
pub struct Task(NonNull<TaskHeader>);

impl Task {
    /// Assigns the collective's tag, so all ranks must create their tasks in the same order. The runtime may free the
    /// datatypes afterwards, unless the reduction calls an operator that the runtime implements.
    ///
    /// # Safety
    /// The collective's ranks and blocks are valid for `communicator`, which outlives the task and does not move.
    /// `on_complete(owner)` is safe to call from any thread.
    #[inline]
    pub unsafe fn new<C: Collective + 'static>(
        communicator: &Communicator,
        collective: C,
        sequence: Sequence,
        on_complete: CompletionCallback,
        owner: *mut (),
    ) -> Self {
        // SAFETY: both constructors have the requirements of this function. Without a GPU, all buffers are in host
        // memory.
        unsafe {
            match communicator.common_module().gpu() {
                None => Self::new_with_host_buffers(communicator, collective, sequence, on_complete, owner),
                Some(gpu) => Self::new_with_gpu(gpu, communicator, collective, sequence, on_complete, owner),
            }
        }
    }

    /// # Safety
    /// The requirements of [`Self::new`] are met, and every buffer is in host memory.
    #[inline(always)]
    unsafe fn new_with_host_buffers<C: Collective + 'static>(
        communicator: &Communicator,
        collective: C,
        sequence: Sequence,
        on_complete: CompletionCallback,
        owner: *mut (),
    ) -> Self {
        // SAFETY: the caller guarantees that `communicator` outlives the task, so its lifetime can be extended. The
        // lane is that communicator's.
        unsafe {
            let (communicator, owner): (&'static Communicator, _) =
                (&*std::ptr::from_ref(communicator), (on_complete, owner));
            if C::SUPPORTS_DEVICE_MESSAGES && communicator.may_have_device_messages(&collective) {
                let path = HostPath::select(communicator, &collective, sequence);
                Self::with_schedule(communicator, collective, sequence, owner, None, move |collective, state| {
                    // The closure is stored in the task, which outlives its schedule.
                    let path = &*std::ptr::from_ref(&path);
                    async move {
                        let schedule =
                            pin!(collective.schedule(state.link(), communicator.select_algorithm(collective)));
                        path.run(state, collective, false, schedule).await;
                    }
                })
            } else if let Some((lease, order)) = communicator.lease_lane(&collective, sequence) {
                let persistent_lane = lease.persistent_index.map(|_| lease.lane());
                let task = Self::with_schedule(
                    communicator,
                    collective,
                    sequence,
                    owner,
                    Some(Algorithm::Segment),
                    move |collective, state| run_on_lane(state.link(), lease.lane(), collective, order),
                );
                (*task.0.as_ptr()).persistent_lane = persistent_lane;
                task
            } else if communicator.may_have_route()
                && let Some(route) = communicator.select_route(&collective, Some(sequence))
            {
                Self::with_schedule(communicator, collective, sequence, owner, None, move |collective, state| {
                    // As above.
                    (*std::ptr::from_ref(&route)).run(state, collective)
                })
            } else {
                let algorithm = communicator.select_algorithm(&collective);
                Self::with_schedule(
                    communicator,
                    collective,
                    sequence,
                    owner,
                    Some(algorithm),
                    move |collective, state| async move {
                        if !collective.is_empty(state.link().size()) {
                            collective.schedule(state.link(), algorithm).await;
                        }
                    },
                )
            }
        }
    }

    /// # Safety
    /// As for [`Self::new`].
    #[inline]
    unsafe fn with_schedule<
        C: Collective + 'static,
        M: Fn(&'static C, &'static CollectiveState<'static>) -> F,
        F: Future<Output = ()>,
    >(
        communicator: &'static Communicator,
        collective: C,
        sequence: Sequence,
        (on_complete, owner): (CompletionCallback, *mut ()),
        algorithm: Option<Algorithm>,
        make_schedule: M,
    ) -> Self {
        const { assert!(align_of::<TaskStorage<C, M, F>>() <= 16) };
        let memory = Scratch::new(communicator.common_module(), size_of::<TaskStorage<C, M, F>>());
        let this = memory.start().cast::<TaskStorage<C, M, F>>();
        let tag = communicator.peek_next_tag(&collective, sequence);
        communicator.advance_tag(tag);
        // SAFETY: `memory` is large enough and aligned. The fields are written individually to avoid copying the
        // uninitialized `schedule`. `start` requires the valid buffers that `CollectiveState::new` needs.
        unsafe {
            (&raw mut (*this).head).write(TaskHeader {
                state: CollectiveState::new(communicator, tag, false),
                communicator,
                algorithm,
                on_complete,
                owner,
                may_run_in_background: collective.reduction().is_none_or(|reduction| reduction.builtin.is_some()),
                persistent_lane: None,
                attempt: TaskStorage::<C, M, F>::attempt,
                begin: TaskStorage::<C, M, F>::begin,
                poll: TaskStorage::<C, M, F>::poll,
                destroy: TaskStorage::<C, M, F>::destroy,
            });
            (&raw mut (*this).layouts).write(RetainedLayouts::default());
            (*this).layouts.retain_layouts(&collective, communicator.common_module());
            (&raw mut (*this).collective).write(collective);
            (&raw mut (*this).make_schedule).write(make_schedule);
            (&raw mut (*this).memory).write(ManuallyDrop::new(memory));
            Self(NonNull::new_unchecked(this.cast()))
        }
    }

    /// Starts the collective. Returns true if it completed immediately; otherwise `on_complete` is called later.
    ///
    /// # Safety
    /// The task is idle, and its buffers and reduction stay valid until it has completed.
    #[inline]
    pub unsafe fn start(&self) -> bool {
        let head = self.0.as_ptr();
        // SAFETY: the caller guarantees that the task is idle, so it has no schedule and no other thread runs it.
        unsafe {
            (*head).persistent_lane.is_some_and(|lane| ((*head).attempt)(head, lane)) || {
                ((*head).begin)(head);
                advance(head)
            }
        }
    }

    /// Returns the result of the last execution and clears the error state.
    ///
    /// # Safety
    /// The task is idle.
    #[inline]
    pub unsafe fn take_result(&self) -> Result<()> {
        // SAFETY: the task is idle, so no other thread accesses its header.
        unsafe { self.0.as_ref() }.state.take_result()
    }
}

impl Drop for Task {
    #[inline]
    fn drop(&mut self) {
        let head = self.0.as_ptr();
        // SAFETY: `start` requires the task to live until it completes, so it is idle and has no schedule.
        unsafe { ((*head).destroy)(head) }
    }
}

/// Polls the schedule until it completes (returns true) or awaits an incomplete request (returns false).
///
/// # Safety
/// The task has a schedule, and no other thread is running it.
#[inline]
unsafe fn advance(head: *mut TaskHeader) -> bool {
    // SAFETY: after `notify` succeeds, another thread may resume the task, so `head` is not accessed again.
    unsafe {
        while !((*head).poll)(head) {
            if CollectiveState::suspend(&raw const (*head).state, head, resume, (*head).may_run_in_background) {
                return false;
            }
        }
        true
    }
}

/// # Safety
/// `advance` suspended a task on `request`.
unsafe fn resume(request: Request) {
    // SAFETY: `advance` stored `head` in the request, and only this callback resumes a suspended task.
    unsafe {
        let head = request.owner_area::<*mut TaskHeader>().read();
        if !advance(head) {
            return;
        }
        let common_module = (*head).communicator.common_module();
        if !is_background_thread() {
            return ((*head).on_complete)((*head).owner);
        }
        let request = common_module.get_request();
        request.owner_area::<*mut TaskHeader>().write(head);
        common_module.channel().defer_callback(request, notify_owner);
    }
}

/// # Safety
/// `resume` has passed a completed task from the progress thread in `request`.
unsafe fn notify_owner(request: Request) {
    // SAFETY: nothing else refers to the request, and the task lives until its owner is notified.
    unsafe {
        let head = request.owner_area::<*mut TaskHeader>().read();
        (*head).communicator.common_module().release_request(request);
        ((*head).on_complete)((*head).owner);
    }
}
