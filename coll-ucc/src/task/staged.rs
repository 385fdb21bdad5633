//! Nonblocking and persistent collectives on device buffers.
//!
//! An outer task waits for the selected stream, fills the staging buffers, runs an inner task, and copies the results
//! to the device. The inner task runs the schedule on the staging buffers, or with device messages.

use std::pin::{Pin, pin};
use std::ptr::{self, NonNull};
use std::task::{Context, Waker};

use tandem_common_ucx::Request;
use tandem_common_ucx::gpu::{Gpu, Staging};

use super::host_path::HostPath;
use super::{CompletionCallback, RetainedLayouts, Task, TaskHeader};
use crate::gpu::DeviceTransfers;
use crate::link::CollectiveState;
use crate::{Algorithm, Collective, Communicator, Sequence};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Loading { ticket: u64 },
    Running,
    Storing,
}

#[repr(C)]
struct StagedTask {
    head: TaskHeader,
    inner: Task,
    staging: Staging,
    step: Step,
    /// Completes when the device has completed the current step.
    device_wait: Option<Request>,
}

impl Task {
    /// Creates a task whose buffers may be in any memory.
    ///
    /// # Safety
    /// The collective's ranks and blocks are valid for `communicator`, which is not moved while the task exists.
    /// `on_complete` is sound to call on `owner` from any thread.
    #[inline(never)]
    pub(super) unsafe fn new_with_gpu<C: Collective + 'static>(
        gpu: &Gpu,
        communicator: &Communicator,
        mut collective: C,
        sequence: Sequence,
        on_complete: CompletionCallback,
        owner: *mut (),
    ) -> Self {
        let mut staging = Staging::new(gpu);
        // SAFETY: the caller guarantees that the arguments are valid, and `new_with_host_buffers` gets only host buffers.
        let task = unsafe {
            // The other ranks must run the schedule too.
            let is_scheduled = communicator.may_have_device_messages(&collective)
                || collective.as_ucc_call().is_none()
                || communicator.route_state().team.get().is_none();
            if C::SUPPORTS_DEVICE_MESSAGES
                && is_scheduled
                && communicator.register_for_device_messages(gpu, &collective, &mut staging)
            {
                DeviceTask::create(gpu, communicator, collective, sequence, on_complete, owner)
            } else {
                collective.stage(&mut staging, communicator);
                Self::new_with_host_buffers(communicator, collective, sequence, on_complete, owner)
            }
        };
        // Any other sequence has its own tag, so it may overtake a collective that waits for the device.
        let may_overtake = !matches!(sequence, Sequence::Nonblocking);
        if staging.is_empty() && (may_overtake || communicator.start_order.is_idle()) {
            task
        } else {
            task.wrap(staging)
        }
    }

    fn wrap(self, staging: Staging) -> Self {
        // SAFETY: the task is idle. The outer state only forwards the inner task's requests and result, and the inner
        // task is only polled, so it never calls its completion callback.
        let head = unsafe {
            let TaskHeader { communicator, algorithm, on_complete, owner, .. } = *self.0.as_ref();
            make_header::<StagedTask>(communicator, 0, algorithm, (on_complete, owner), begin, poll)
        };
        let task = StagedTask { head, inner: self, staging, step: Step::Running, device_wait: None };
        Self(Box::into_non_null(Box::new(task)).cast())
    }
}

/// Returns the header of a boxed task of type `T`.
///
/// # Safety
/// As for [`CollectiveState::new`].
unsafe fn make_header<T>(
    communicator: &'static Communicator,
    tag: i32,
    algorithm: Option<Algorithm>,
    (on_complete, owner): (CompletionCallback, *mut ()),
    begin: unsafe fn(*mut TaskHeader),
    poll: unsafe fn(*mut TaskHeader) -> bool,
) -> TaskHeader {
    // SAFETY: the caller guarantees that the schedule's buffers stay valid until it completes.
    let state = unsafe { CollectiveState::new(communicator, tag, false) };
    let destroy = destroy::<T>;
    TaskHeader {
        state,
        communicator,
        algorithm,
        on_complete,
        owner,
        may_run_in_background: false,
        persistent_lane: None,
        attempt: |_, _| false,
        begin,
        poll,
        destroy,
    }
}

/// # Safety
/// `head` points to an idle `StagedTask`.
unsafe fn begin(head: *mut TaskHeader) {
    // SAFETY: nothing else accesses an idle task.
    let task = unsafe { &mut *head.cast::<StagedTask>() };
    task.step = Step::Loading { ticket: task.head.communicator.start_order.issue_ticket() };
    task.staging.begin();
}

/// Advances the current step's work on the device, and returns whether it is complete.
///
/// # Safety
/// The task has begun, and no other thread is running it.
unsafe fn poll_step(task: *mut StagedTask) -> bool {
    // SAFETY: `Task::start` requires valid buffers, and the task repeats this call until it returns true.
    unsafe {
        match (*task).step {
            Step::Loading { ticket } => {
                (*task).staging.poll_load() && (*task).head.communicator.start_order.is_next(ticket)
            }
            Step::Running => true,
            Step::Storing => (*task).staging.poll_store(),
        }
    }
}

/// # Safety
/// `head` points to a `StagedTask` that has begun, and no other thread is running it.
unsafe fn poll(head: *mut TaskHeader) -> bool {
    let task = head.cast::<StagedTask>();
    // SAFETY: the inner task begins once per execution. While the task waits for the device, only the condition
    // accesses it.
    unsafe {
        let (inner, communicator) = ((*task).inner.0.as_ptr(), (*head).communicator);
        let common_module = communicator.common_module();
        if let Some(request) = (*task).device_wait.take() {
            common_module.release_request(request);
        }
        while poll_step(task) {
            let is_starting = match std::mem::replace(&mut (*task).step, Step::Running) {
                Step::Storing => return true,
                step => step != Step::Running,
            };
            if is_starting {
                ((*inner).begin)(inner);
            }
            let is_complete = ((*inner).poll)(inner);
            if is_starting {
                communicator.start_order.mark_started();
            }
            if !is_complete {
                (*head).state.awaited_request.set((*inner).state.awaited_request.take());
                return false;
            }
            if let Err(error) = (*inner).state.take_result() {
                (*head).state.record_error(error);
                return true;
            }
            (*task).step = Step::Storing;
        }
        let request = common_module.get_request();
        (*task).device_wait = Some(request);
        (*head).state.awaited_request.set(Some(request));
        common_module.channel().complete_when(request, Box::new(move || poll_step(task)));
        false
    }
}

/// # Safety
/// `head` points to an idle, boxed `T`, and is not used again.
unsafe fn destroy<T>(head: *mut TaskHeader) {
    // SAFETY: the pointer came from `Box::into_non_null`.
    drop(unsafe { Box::from_raw(head.cast::<T>()) });
}

/// An inner task that runs its schedule with device messages.
#[repr(C)]
struct DeviceTask<C> {
    head: TaskHeader,
    /// Borrows the other fields.
    schedule: Option<Pin<Box<dyn Future<Output = ()>>>>,
    gpu: Gpu,
    collective: C,
    path: HostPath<'static>,
    _layouts: RetainedLayouts,
}

impl<C: Collective + 'static> DeviceTask<C> {
    /// # Safety
    /// As for [`Task::new`]. The task begins only after the selected stream has completed.
    unsafe fn create(
        gpu: &Gpu,
        communicator: &Communicator,
        collective: C,
        sequence: Sequence,
        on_complete: CompletionCallback,
        owner: *mut (),
    ) -> Task {
        let (tag, mut layouts) = (communicator.peek_next_tag(&collective, sequence), RetainedLayouts::default());
        communicator.advance_tag(tag);
        layouts.retain_layouts(&collective, communicator.common_module());
        // SAFETY: the communicator outlives the task, and `Task::start` requires valid buffers.
        let (head, communicator) = unsafe {
            let communicator: &'static Communicator = &*ptr::from_ref(communicator);
            (make_header::<Self>(communicator, tag, None, (on_complete, owner), Self::begin, Self::poll), communicator)
        };
        let path = match communicator.may_have_device_messages(&collective) {
            true => HostPath::select(communicator, &collective, sequence),
            false => HostPath::Schedule,
        };
        let task = Self { head, schedule: None, gpu: *gpu, collective, path, _layouts: layouts };
        Task(NonNull::cast(Box::into_non_null(Box::new(task))))
    }

    /// # Safety
    /// `head` points to an idle `Self`.
    unsafe fn begin(head: *mut TaskHeader) {
        let task = head.cast::<Self>();
        // SAFETY: the task is never moved, and `poll` drops the schedule before the task becomes idle.
        unsafe {
            let (head, gpu, collective, path) = (&(*task).head, &(*task).gpu, &(*task).collective, &(*task).path);
            head.record_start(collective);
            (*task).schedule = Some(Box::pin(async move {
                let transfers = DeviceTransfers::new(gpu, head.communicator, &head.state, false);
                let schedule = pin!(collective.schedule(&transfers, head.communicator.select_algorithm(collective)));
                path.run(&head.state, collective, true, schedule).await;
            }));
        }
    }

    /// # Safety
    /// `head` points to a `Self` that has begun, and no other thread is running it.
    unsafe fn poll(head: *mut TaskHeader) -> bool {
        // SAFETY: the schedule borrows only the task's other fields.
        let schedule = unsafe { &mut (*head.cast::<Self>()).schedule };
        schedule.take_if(|future| future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready()).is_some()
    }
}
