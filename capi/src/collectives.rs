//! Collectives of a standalone runtime.

use std::ffi::c_void;

use tandem_common_ucx::Reduction;
use tandem_standalone::{CallMode, Operator, RankBlocks, Result, Session, Spread, SubmitResult, receives_result};

use crate::checks::{check_array, check_non_null, check_region};
use crate::datatype::{check_buffer, check_datatype, tandem_datatype, tandem_operator};
use crate::messages::tandem_request;
use crate::runtime::{get_session, tandem_runtime};
use crate::status::{convert_errors, tandem_status};

/// # Safety
/// `runtime` is null or open, and `request` is null or writable.
#[inline(always)]
unsafe fn submit(
    call_name: &'static str,
    runtime: *const tandem_runtime,
    request: *mut *mut tandem_request,
    call: impl FnOnce(&Session, CallMode) -> SubmitResult,
) -> tandem_status {
    // SAFETY: the caller guarantees that `runtime` is open, and `request` is written only if it is not null.
    convert_errors(call_name, || unsafe {
        if let Some(transfer) =
            call(get_session(runtime)?, if request.is_null() { CallMode::Blocking } else { CallMode::Nonblocking })?
        {
            request.write(transfer.0.as_ptr().cast());
        }
        Ok(())
    })
}

/// A buffer may be null only if its maximum count is 0.
fn get_max_count(counts: &[usize]) -> usize {
    counts.iter().copied().max().unwrap_or_default()
}

/// # Safety
/// `datatype` is null or valid, and each array is null or has one item per rank.
unsafe fn check_variable_blocks(
    session: &Session,
    (base, datatype): (*const c_void, *const tandem_datatype),
    (counts, displacements): (*const usize, *const usize),
    parameter: &str,
) -> Result<RankBlocks> {
    // SAFETY: the caller guarantees the array lengths and the datatype, and uses the blocks on `session`.
    unsafe {
        let counts = check_array(counts, session.rank_count(), "counts")?;
        let displacements = check_array(displacements, session.rank_count(), "displacements")?;
        let region = check_buffer(session, (base, get_max_count(counts), datatype), parameter)?;
        session.create_variable_blocks(|rank| region.slice(displacements[rank], counts[rank]))
    }
}

/// # Safety
/// `datatype` and `op` are null or valid.
#[inline]
unsafe fn check_reduction(
    session: &Session,
    datatype: *const tandem_datatype,
    op: *const tandem_operator,
) -> Result<Reduction> {
    // SAFETY: a non-null `op` comes from `return_operator`, and the caller keeps both handles valid during the call.
    unsafe {
        check_non_null(op, "op")?
            .cast::<Operator>()
            .as_ref()
            .create_reduction(check_datatype(session, datatype, "datatype")?)
    }
}

/// # Safety
/// As for [`tandem_allreduce`].
#[inline(always)]
unsafe fn reduce(
    session: &Session,
    mode: CallMode,
    (input, output): (*const c_void, *mut c_void),
    count: usize,
    (datatype, op): (*const tandem_datatype, *const tandem_operator),
    spread: Spread,
) -> SubmitResult {
    // SAFETY: the caller guarantees valid handles, and `count` elements at `input` and at a used `output`.
    unsafe {
        let reduction = check_reduction(session, datatype, op)?;
        check_region(input, count, reduction.element, "input")?;
        if receives_result(spread, session.rank()) {
            check_region(output, count, reduction.element, "output")?;
        }
        session.reduce(mode, reduction, (input.cast(), output.cast()), count, spread)
    }
}

/// Completes when every rank has called it.
///
/// # Safety
/// `runtime` is open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_barrier(
    runtime: *const tandem_runtime,
    request: *mut *mut tandem_request,
) -> tandem_status {
    // SAFETY: the caller passes an open `runtime`, and a null or writable `request`.
    unsafe { submit("tandem_barrier", runtime, request, |session, mode| session.barrier(mode)) }
}

/// Copies the root's buffer to every rank.
///
/// # Safety
/// The handles are valid, and the buffers stay valid until the collective completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_broadcast(
    runtime: *const tandem_runtime,
    buffer: *mut c_void,
    count: usize,
    datatype: *const tandem_datatype,
    root: u32,
    request: *mut *mut tandem_request,
) -> tandem_status {
    // SAFETY: the caller passes valid handles and arrays, and keeps the buffers valid until completion.
    unsafe {
        submit("tandem_broadcast", runtime, request, |session, mode| {
            session.broadcast(mode, check_buffer(session, (buffer, count, datatype), "buffer")?, root)
        })
    }
}

/// The root receives `receive_count` elements from each rank. Other ranks' receive arguments are ignored. In every
/// gather, scatter and allgather, a rank's local buffer may be its block of the other buffer (in place).
///
/// # Safety
/// The handles are valid, and the buffers stay valid until the collective completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_gather(
    runtime: *const tandem_runtime,
    send: *const c_void,
    send_count: usize,
    send_type: *const tandem_datatype,
    receive: *mut c_void,
    receive_count: usize,
    receive_type: *const tandem_datatype,
    root: u32,
    request: *mut *mut tandem_request,
) -> tandem_status {
    // SAFETY: the caller passes valid handles and arrays, and keeps the buffers valid until completion.
    unsafe {
        submit("tandem_gather", runtime, request, |session, mode| {
            session.gather_or_scatter(
                mode,
                (false, false),
                check_buffer(session, (send, send_count, send_type), "send")?,
                || {
                    session.create_uniform_blocks(check_buffer(
                        session,
                        (receive, receive_count, receive_type),
                        "receive",
                    )?)
                },
                root,
            )
        })
    }
}

/// As `tandem_gather`, with each rank's count and its displacement in elements.
///
/// # Safety
/// The handles are valid, and the buffers stay valid until the collective completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_gatherv(
    runtime: *const tandem_runtime,
    send: *const c_void,
    send_count: usize,
    send_type: *const tandem_datatype,
    receive: *mut c_void,
    counts: *const usize,
    displacements: *const usize,
    receive_type: *const tandem_datatype,
    root: u32,
    request: *mut *mut tandem_request,
) -> tandem_status {
    // SAFETY: the caller passes valid handles and arrays, and keeps the buffers valid until completion.
    unsafe {
        submit("tandem_gatherv", runtime, request, |session, mode| {
            session.gather_or_scatter(
                mode,
                (false, true),
                check_buffer(session, (send, send_count, send_type), "send")?,
                || check_variable_blocks(session, (receive, receive_type), (counts, displacements), "receive"),
                root,
            )
        })
    }
}

/// The root sends `send_count` elements to each rank. Other ranks' send arguments are ignored.
///
/// # Safety
/// The handles are valid, and the buffers stay valid until the collective completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_scatter(
    runtime: *const tandem_runtime,
    send: *const c_void,
    send_count: usize,
    send_type: *const tandem_datatype,
    receive: *mut c_void,
    receive_count: usize,
    receive_type: *const tandem_datatype,
    root: u32,
    request: *mut *mut tandem_request,
) -> tandem_status {
    // SAFETY: the caller passes valid handles and arrays, and keeps the buffers valid until completion.
    unsafe {
        submit("tandem_scatter", runtime, request, |session, mode| {
            session.gather_or_scatter(
                mode,
                (true, false),
                check_buffer(session, (receive, receive_count, receive_type), "receive")?,
                || session.create_uniform_blocks(check_buffer(session, (send, send_count, send_type), "send")?),
                root,
            )
        })
    }
}

/// As `tandem_scatter`, with each rank's count and its displacement in elements.
///
/// # Safety
/// The handles are valid, and the buffers stay valid until the collective completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_scatterv(
    runtime: *const tandem_runtime,
    send: *const c_void,
    counts: *const usize,
    displacements: *const usize,
    send_type: *const tandem_datatype,
    receive: *mut c_void,
    receive_count: usize,
    receive_type: *const tandem_datatype,
    root: u32,
    request: *mut *mut tandem_request,
) -> tandem_status {
    // SAFETY: the caller passes valid handles and arrays, and keeps the buffers valid until completion.
    unsafe {
        submit("tandem_scatterv", runtime, request, |session, mode| {
            session.gather_or_scatter(
                mode,
                (true, true),
                check_buffer(session, (receive, receive_count, receive_type), "receive")?,
                || check_variable_blocks(session, (send, send_type), (counts, displacements), "send"),
                root,
            )
        })
    }
}

/// Every rank receives `receive_count` elements from each rank.
///
/// # Safety
/// The handles are valid, and the buffers stay valid until the collective completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_allgather(
    runtime: *const tandem_runtime,
    send: *const c_void,
    send_count: usize,
    send_type: *const tandem_datatype,
    receive: *mut c_void,
    receive_count: usize,
    receive_type: *const tandem_datatype,
    request: *mut *mut tandem_request,
) -> tandem_status {
    // SAFETY: the caller passes valid handles and arrays, and keeps the buffers valid until completion.
    unsafe {
        submit("tandem_allgather", runtime, request, |session, mode| {
            session.allgather(
                mode,
                check_buffer(session, (send, send_count, send_type), "send")?,
                session.create_uniform_blocks(check_buffer(
                    session,
                    (receive, receive_count, receive_type),
                    "receive",
                )?)?,
            )
        })
    }
}

/// As `tandem_allgather`, with each rank's count and its displacement in elements.
///
/// # Safety
/// The handles are valid, and the buffers stay valid until the collective completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_allgatherv(
    runtime: *const tandem_runtime,
    send: *const c_void,
    send_count: usize,
    send_type: *const tandem_datatype,
    receive: *mut c_void,
    counts: *const usize,
    displacements: *const usize,
    receive_type: *const tandem_datatype,
    request: *mut *mut tandem_request,
) -> tandem_status {
    // SAFETY: the caller passes valid handles and arrays, and keeps the buffers valid until completion.
    unsafe {
        submit("tandem_allgatherv", runtime, request, |session, mode| {
            session.allgather(
                mode,
                check_buffer(session, (send, send_count, send_type), "send")?,
                check_variable_blocks(session, (receive, receive_type), (counts, displacements), "receive")?,
            )
        })
    }
}

/// Block `j` of rank `i` becomes block `i` of rank `j`. The counts are per block. `send` and `receive` do not overlap.
///
/// # Safety
/// The handles are valid, and the buffers stay valid until the collective completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_alltoall(
    runtime: *const tandem_runtime,
    send: *const c_void,
    send_count: usize,
    send_type: *const tandem_datatype,
    receive: *mut c_void,
    receive_count: usize,
    receive_type: *const tandem_datatype,
    request: *mut *mut tandem_request,
) -> tandem_status {
    // SAFETY: the caller passes valid handles and arrays, and keeps the buffers valid until completion.
    unsafe {
        submit("tandem_alltoall", runtime, request, |session, mode| {
            session.alltoall(
                mode,
                session.create_uniform_blocks(check_buffer(session, (send, send_count, send_type), "send")?)?,
                session.create_uniform_blocks(check_buffer(
                    session,
                    (receive, receive_count, receive_type),
                    "receive",
                )?)?,
            )
        })
    }
}

/// As `tandem_alltoall`, with each block's count and its displacement in elements.
///
/// # Safety
/// The handles are valid, and the buffers stay valid until the collective completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_alltoallv(
    runtime: *const tandem_runtime,
    send: *const c_void,
    send_counts: *const usize,
    send_displacements: *const usize,
    send_type: *const tandem_datatype,
    receive: *mut c_void,
    receive_counts: *const usize,
    receive_displacements: *const usize,
    receive_type: *const tandem_datatype,
    request: *mut *mut tandem_request,
) -> tandem_status {
    // SAFETY: the caller passes valid handles and arrays, and keeps the buffers valid until completion.
    unsafe {
        submit("tandem_alltoallv", runtime, request, |session, mode| {
            session.alltoall(
                mode,
                check_variable_blocks(session, (send, send_type), (send_counts, send_displacements), "send")?,
                check_variable_blocks(
                    session,
                    (receive, receive_type),
                    (receive_counts, receive_displacements),
                    "receive",
                )?,
            )
        })
    }
}

/// Every rank receives the reduction over all ranks. In every reduction, `input` may equal `output`, and all ranks pass
/// the same layout and operator.
///
/// # Safety
/// The handles are valid, and the buffers stay valid until the collective completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_allreduce(
    runtime: *const tandem_runtime,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    datatype: *const tandem_datatype,
    op: *const tandem_operator,
    request: *mut *mut tandem_request,
) -> tandem_status {
    // SAFETY: the caller passes valid handles and arrays, and keeps the buffers valid until completion.
    unsafe {
        submit("tandem_allreduce", runtime, request, |session, mode| {
            reduce(session, mode, (input, output), count, (datatype, op), Spread::All)
        })
    }
}

/// The root receives the reduction over all ranks. Other ranks ignore `output`.
///
/// # Safety
/// The handles are valid, and the buffers stay valid until the collective completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_reduce(
    runtime: *const tandem_runtime,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    datatype: *const tandem_datatype,
    op: *const tandem_operator,
    root: u32,
    request: *mut *mut tandem_request,
) -> tandem_status {
    // SAFETY: the caller passes valid handles and arrays, and keeps the buffers valid until completion.
    unsafe {
        submit("tandem_reduce", runtime, request, |session, mode| {
            reduce(session, mode, (input, output), count, (datatype, op), Spread::Root(root))
        })
    }
}

/// Each rank receives the reduction over the ranks up to and including itself.
///
/// # Safety
/// The handles are valid, and the buffers stay valid until the collective completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_scan(
    runtime: *const tandem_runtime,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    datatype: *const tandem_datatype,
    op: *const tandem_operator,
    request: *mut *mut tandem_request,
) -> tandem_status {
    // SAFETY: the caller passes valid handles and arrays, and keeps the buffers valid until completion.
    unsafe {
        submit("tandem_scan", runtime, request, |session, mode| {
            reduce(session, mode, (input, output), count, (datatype, op), Spread::Inclusive)
        })
    }
}

/// Each rank receives the reduction over the lower ranks. Rank 0 ignores `output`.
///
/// # Safety
/// The handles are valid, and the buffers stay valid until the collective completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_exscan(
    runtime: *const tandem_runtime,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    datatype: *const tandem_datatype,
    op: *const tandem_operator,
    request: *mut *mut tandem_request,
) -> tandem_status {
    // SAFETY: the caller passes valid handles and arrays, and keeps the buffers valid until completion.
    unsafe {
        submit("tandem_exscan", runtime, request, |session, mode| {
            reduce(session, mode, (input, output), count, (datatype, op), Spread::Exclusive)
        })
    }
}

/// Reduces over all ranks. Rank 0 receives the first `counts[0]` elements, rank 1 the next `counts[1]`, and so on.
///
/// # Safety
/// The handles are valid, and the buffers stay valid until the collective completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_reduce_scatter(
    runtime: *const tandem_runtime,
    input: *const c_void,
    output: *mut c_void,
    counts: *const usize,
    datatype: *const tandem_datatype,
    op: *const tandem_operator,
    request: *mut *mut tandem_request,
) -> tandem_status {
    // SAFETY: the caller passes valid handles and arrays, and keeps the buffers valid until completion.
    unsafe {
        submit("tandem_reduce_scatter", runtime, request, |session, mode| {
            let (reduction, counts) =
                (check_reduction(session, datatype, op)?, check_array(counts, session.rank_count(), "counts")?);
            check_region(input, get_max_count(counts), reduction.element, "input")?;
            check_region(output, counts[session.rank() as usize], reduction.element, "output")?;
            session.reduce_scatter(mode, reduction, (input.cast(), output.cast()), counts)
        })
    }
}
