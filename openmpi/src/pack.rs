//! Replaces `MPI_Pack`, `MPI_Unpack` and `MPI_Sendrecv_replace` with functions that use the cached plans, and
//! `MPI_Isendrecv_replace` with one that accepts device buffers.
//!
//! Open MPI has no component for these calls, so their symbols are rebound. A call with an invalid argument goes to
//! Open MPI's function, which reports the error.

use std::ffi::{c_int, c_void};

use tandem_common_ucx::gpu::Gpu;
use tandem_common_ucx::{Buffer, Datatype, Scratch, hooks};
use tandem_pml_ucx::SendMode;

use crate::abi::{self, Communicator, SUCCESS, Status};
use crate::communicator::{State, get_state_if_added};
use crate::error::to_error_code;
use crate::ompi::ompi;
use crate::status::{finish_receive, make_pattern};
use crate::{repair, session};

/// The index and the type of `pml_irecv` in [`abi::PmlMessageFunctions`].
const IRECV_INDEX: usize = 1;
type Irecv =
    unsafe extern "C" fn(*const u8, usize, Datatype, c_int, c_int, *mut Communicator, *mut *mut abi::Request) -> c_int;

/// Rebinds the functions for the objects that are loaded and for later ones. Returns the causes of the failures.
pub fn install() -> Vec<String> {
    let ompi = ompi();
    let [pack, unpack, sendrecv_replace] =
        crate::profile::wrap_pack_functions([pack as _, unpack as _, sendrecv_replace as _]);
    let mut functions: Vec<(&str, *const c_void, *const c_void)> = vec![
        ("MPI_Pack", ompi.PMPI_Pack as _, pack),
        ("MPI_Unpack", ompi.PMPI_Unpack as _, unpack),
        ("MPI_Sendrecv_replace", ompi.PMPI_Sendrecv_replace as _, sendrecv_replace),
    ];
    functions.extend(ompi.isendrecv_replace.map(|old| ("MPI_Isendrecv_replace", old as _, isendrecv_replace as _)));
    // A profiling tool defines the first name, which then stays bound to it, and imports the second.
    let replacements = functions
        .iter()
        .flat_map(|&(name, old, new)| [name.to_owned(), format!("P{name}")].map(|name| (name, old, new)));
    // libmpi depends on the library that defines it.
    const COMMIT_NAME: &str = "opal_datatype_commit";
    let commit = (COMMIT_NAME.into(), ompi.opal_datatype_commit as _, repair::commit as _);
    // SAFETY: each replacement has the signature of its original, and calls that after the session has ended.
    unsafe {
        let mut failures =
            hooks::replace_imports_everywhere(COMMIT_NAME, &replacements.chain([commit]).collect::<Vec<_>>());
        let result = functions.iter().try_for_each(|&(_, old, new)| hooks::replace_exports(old, new));
        failures.extend(
            result.err().map(|cause| format!("libraries that are loaded later use Open MPI's MPI_Pack: {cause}")),
        );
        failures
    }
}

/// Returns `None` unless tandem is running and the arguments are valid.
///
/// # Safety
/// A handle that is not null is one of Open MPI's objects.
#[inline(always)]
unsafe fn check_arguments<'a>(
    (base, count, datatype): (*const u8, c_int, *mut abi::Datatype),
    communicator: *mut Communicator,
) -> Option<(&'a State, Buffer)> {
    session::current()?;
    // SAFETY: the caller guarantees the handles.
    unsafe {
        let is_usable =
            !communicator.is_null() && ompi().get_communicator_flags(communicator) & abi::COMM_UNUSABLE == 0;
        is_usable.then_some(())?;
        let state = get_state_if_added(communicator).filter(|_| communicator != ompi().ompi_mpi_comm_null)?;
        let flags = datatype.as_ref().filter(|_| datatype != ompi().ompi_mpi_datatype_null)?.flags;
        let is_committed = flags & (abi::DATATYPE_COMMITTED | abi::DATATYPE_UNUSABLE) == abi::DATATYPE_COMMITTED;
        (is_committed && !(base.is_null() && ompi().is_predefined(&*datatype))).then_some(())?;
        let convertor = state.common_module.convertor();
        Some((state, convertor.buffer(base, count.try_into().ok()?, Datatype(datatype.cast())).ok()?))
    }
}

/// Copies between the elements and the packed bytes at `position`, and advances that. Has no effect if it returns `None`.
///
/// # Safety
/// The arguments are those of `MPI_Pack` or `MPI_Unpack`.
#[inline(always)]
unsafe fn try_convert(
    elements: (*const u8, c_int, *mut abi::Datatype),
    (packed, packed_len, position): (*mut u8, c_int, *mut c_int),
    communicator: *mut Communicator,
    is_pack: bool,
) -> Option<c_int> {
    // SAFETY: the caller guarantees the arguments, and the packed range is checked.
    unsafe {
        let (state, buffer) = check_arguments(elements, communicator)?;
        let start = usize::try_from(*position.as_ref()?).ok().filter(|_| !packed.is_null())?;
        let end = c_int::try_from(start + buffer.len()).ok().filter(|&end| end <= packed_len)?;
        let packed = Buffer::contiguous(packed.add(start), buffer.len());
        state.common_module.convertor().count_packing(&buffer);
        let (source, destination) = if is_pack { (buffer, packed) } else { (packed, buffer) };
        Gpu::copy_after_stream(source, destination);
        *position = end;
    }
    Some(SUCCESS)
}

unsafe extern "C" fn pack(
    base: *const u8,
    count: c_int,
    datatype: *mut abi::Datatype,
    packed: *mut u8,
    packed_len: c_int,
    position: *mut c_int,
    communicator: *mut Communicator,
) -> c_int {
    // SAFETY: the arguments are the program's.
    unsafe {
        try_convert((base, count, datatype), (packed, packed_len, position), communicator, true)
            .unwrap_or_else(|| (ompi().PMPI_Pack)(base, count, datatype, packed, packed_len, position, communicator))
    }
}

unsafe extern "C" fn unpack(
    packed: *mut u8,
    packed_len: c_int,
    position: *mut c_int,
    base: *const u8,
    count: c_int,
    datatype: *mut abi::Datatype,
    communicator: *mut Communicator,
) -> c_int {
    // SAFETY: the arguments are the program's.
    unsafe {
        try_convert((base, count, datatype), (packed, packed_len, position), communicator, false)
            .unwrap_or_else(|| (ompi().PMPI_Unpack)(packed, packed_len, position, base, count, datatype, communicator))
    }
}

/// False also for `MPI_PROC_NULL`, with which Open MPI's functions need no second buffer.
fn is_valid_exchange(
    state: &State,
    (destination, send_tag): (c_int, c_int),
    (source, receive_tag): (c_int, c_int),
) -> bool {
    let is_rank = |rank: c_int| (rank as usize) < state.pml.peer_count();
    is_rank(destination) && (is_rank(source) || source == abi::ANY) && send_tag >= 0 && receive_tag >= abi::ANY
}

/// Open MPI's function packs a device buffer without waiting for the stream, or with the CPU. This one sends a copy
/// like a buffered send, so the request is that of the receive.
unsafe extern "C" fn isendrecv_replace(
    base: *const u8,
    count: c_int,
    datatype: *mut abi::Datatype,
    destination: c_int,
    send_tag: c_int,
    source: c_int,
    receive_tag: c_int,
    communicator: *mut Communicator,
    handle: *mut *mut abi::Request,
) -> c_int {
    // SAFETY: the arguments are the program's, and are checked. The copy of a device buffer uses no storage of the caller.
    unsafe {
        let checked = check_arguments((base, count, datatype), communicator).filter(|(state, buffer)| {
            is_valid_exchange(state, (destination, send_tag), (source, receive_tag))
                && !handle.is_null()
                && state.common_module.gpu().is_some_and(|gpu| gpu.is_device_buffer(buffer))
        });
        let Some((state, buffer)) = checked else {
            let original = ompi().isendrecv_replace.expect("only a function that exists is replaced");
            return original(base, count, datatype, destination, send_tag, source, receive_tag, communicator, handle);
        };
        let copied = state.pml.send_buffered(&buffer, destination as u32, send_tag, std::ptr::null_mut(), |_| {});
        state.common_module.wait_until(|| copied.as_ref().is_none_or(|copied| copied.get()));
        // Through the table, whose entry the profile may have wrapped.
        let irecv = std::mem::transmute::<*const (), Irecv>((*ompi().interface.call_tables.pml)[IRECV_INDEX].0);
        irecv(base, count as usize, Datatype(datatype.cast()), source, receive_tag, communicator, handle)
    }
}

unsafe extern "C" fn sendrecv_replace(
    base: *const u8,
    count: c_int,
    datatype: *mut abi::Datatype,
    destination: c_int,
    send_tag: c_int,
    source: c_int,
    receive_tag: c_int,
    communicator: *mut Communicator,
    status: *mut Status,
) -> c_int {
    // SAFETY: the arguments are the program's, and the ranks and tags are checked.
    unsafe {
        let checked = check_arguments((base, count, datatype), communicator)
            .filter(|(state, _)| is_valid_exchange(state, (destination, send_tag), (source, receive_tag)));
        let Some((state, buffer)) = checked else {
            let original = ompi().PMPI_Sendrecv_replace;
            return original(base, count, datatype, destination, send_tag, source, receive_tag, communicator, status);
        };
        let error = exchange(state, &buffer, (destination as u32, send_tag), (source, receive_tag), status);
        if error != SUCCESS {
            (ompi().PMPI_Comm_call_errhandler)(communicator, error);
        }
        error
    }
}

/// Most sends complete at once, so only the others need a second buffer.
///
/// # Safety
/// The buffer is valid, the ranks are in the communicator, and `status` is null or writable.
unsafe fn exchange(
    State { common_module, pml, .. }: &State,
    buffer: &Buffer,
    (destination, send_tag): (u32, c_int),
    (source, receive_tag): (c_int, c_int),
    status: *mut Status,
) -> c_int {
    let pattern = make_pattern(source, receive_tag);
    // SAFETY: the caller guarantees the arguments. The request is new, and completes before the buffer is written.
    unsafe {
        if pml.send_inline(buffer, destination, send_tag) {
            return finish_receive(pml.receive(buffer, pattern), status);
        }
        let send = common_module.get_request();
        let is_sent = pml.start_send(send, buffer, destination, send_tag, SendMode::Standard.to_options(true), None);
        let on_device = common_module.gpu().filter(|_| !is_sent).and_then(|gpu| gpu.allocate_on_same_device(buffer));
        let on_host = (!is_sent && on_device.is_none()).then(|| Scratch::new(common_module, buffer.len()));
        let start = on_device.as_ref().map(|memory| memory.start()).or(on_host.as_ref().map(Scratch::start));
        let staging = start.map(|start| Buffer::contiguous(start, buffer.len()));
        let (received, result) = pml.receive(staging.as_ref().unwrap_or(buffer), pattern);
        common_module.wait(send);
        if let Some(staging) = staging {
            Gpu::copy_after_stream(staging.slice(0..received.bytes), buffer.slice(0..received.bytes));
        }
        let send_error = to_error_code(send.result().map(drop));
        common_module.release_request(send);
        Some(finish_receive((received, result), status)).filter(|&error| error != SUCCESS).unwrap_or(send_error)
    }
}
