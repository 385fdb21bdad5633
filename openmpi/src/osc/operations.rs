//! Converts the arguments of put, get and accumulate calls to an `Operation`.
//!
//! With `HAS_REQUEST` a function is the request-based variant. The other is called without its last argument.

use std::ffi::c_int;
use std::ptr;

use tandem_common_ucx::gpu::{Access, Gpu};
use tandem_common_ucx::{Buffer, Datatype, Reduction, Request};
use tandem_osc_ucx::{Action, Completion, Error, Operation};

use super::get_module;
use crate::abi::{self, CallTypes, Integer, Op, SUCCESS};
use crate::error::{ERR_OP, ERR_TYPE, log_error, to_error_code, to_window_error_class};
use crate::ompi::ompi;
use crate::request::{OmpiRequest, Payload};
use crate::session;

/// The bits of a reduction's code that have the operation's index. The others have the datatype's id.
const OPERATION_BITS: u32 = 4;
const MAX_SWAPPED_BYTES: usize = 32;

type Handle = *mut *mut abi::Request;

/// The address, count and datatype of a buffer.
type Triple = (*const u8, usize, *mut abi::Datatype);

/// The rank, displacement, count and datatype of a target.
type TargetArguments = (c_int, isize, usize, *mut abi::Datatype);

/// Returns `None` if the operation is not defined on the datatype.
#[inline(always)]
pub fn find_reduction(code: u16) -> Option<&'static Reduction> {
    session::current()?
        .kernels
        .by_code
        .get(usize::from(code))?
        .get_or_init(|| make_reduction(code).map(Box::new))
        .as_deref()
}

#[cold]
fn make_reduction(code: u16) -> Option<Reduction> {
    let (session, ompi) = (session::current()?, ompi());
    let op = abi::find_operator(ompi, usize::from(code) % (1 << OPERATION_BITS))?;
    // SAFETY: a code has the id of a predefined datatype, and predefined objects are live during the session.
    unsafe {
        let datatype = match code >> OPERATION_BITS {
            // In Open MPI 4.1.2 and 4.1.3 the table has `MPI_LONG` for this id.
            id if i32::from(id) == (*ompi.ompi_mpi_unsigned_long).id => ompi.ompi_mpi_unsigned_long,
            id => *ompi.ompi_datatype_basicDatatypes.add(id.into()),
        };
        let reduction = session.kernels.make_reduction(&session.common_module, op, Datatype(datatype.cast())).ok()?;
        (reduction.builtin.is_some() || abi::find_intrinsic_index(ompi, &ompi.interface, op, datatype).is_some())
            .then_some(reduction)
    }
}

/// Returns the action of an accumulate call.
///
/// # Safety
/// Both handles are live.
#[inline(always)]
unsafe fn make_action(op: *mut Op, datatype: *mut abi::Datatype) -> Option<Action<'static>> {
    // SAFETY: the caller guarantees the handles.
    unsafe {
        let element = match ompi().is_predefined(&*datatype) {
            false => (ompi().ompi_datatype_get_single_predefined_type_from_args)(datatype).as_ref(),
            true => Some(&*datatype),
        };
        let element_size = element.map_or(1, |element| element.size.max(1)) as u16;
        match op.as_ref().filter(|op| op.flags & abi::OP_INTRINSIC != 0)?.fortran_index {
            abi::OP_NO_OP => Some(Action::AtomicGet { element_size }),
            abi::OP_REPLACE => Some(Action::Replace { element_size }),
            index => {
                let code = u16::try_from(abi::get_reduction_id(element?)).ok()? << OPERATION_BITS | index as u16;
                Some(Action::Reduce { code, reduction: find_reduction(code)? })
            }
        }
    }
}

#[cold]
fn reject_operation(name: &str) -> c_int {
    log_error(format_args!(
        "{name}: op is not a predefined operation that is defined on the elements of the target datatype"
    ));
    ERR_OP
}

/// The error of an operation that failed after its call returned.
struct WindowPayload(Option<Error>);

impl Payload for WindowPayload {
    const KIND: c_int = abi::REQUEST_WIN;
}

/// # Safety
/// `start_request` created `request`, whose operation is complete at the origin.
unsafe fn on_complete(request: Request) {
    let this = request.owner_area::<OmpiRequest<WindowPayload>>();
    // SAFETY: the caller guarantees the request.
    unsafe {
        let payload: &mut WindowPayload = &mut (*this).payload;
        let error = match payload.0.take() {
            Some(error) => to_window_error_class("a one-sided request", error),
            None => to_error_code(request.result().map(drop)),
        };
        OmpiRequest::complete(this, abi::Status { error, ..abi::Status::default() });
    }
}

/// # Safety
/// As for [`start`].
#[inline(never)]
unsafe fn start_request(raw: *mut abi::Window, operation: Operation, handle: Handle) -> Result<(), Error> {
    // SAFETY: the request is new, and the caller guarantees the other arguments.
    unsafe {
        let module = get_module(raw);
        let request = module.common_module.get_request();
        let this = OmpiRequest::init_for_object(request, module.common_module, raw.cast(), WindowPayload(None));
        let payload: &mut WindowPayload = &mut (*this).payload;
        request.mark_delivered();
        let completion = Some(Completion { request, callback: on_complete, error: &raw mut payload.0 });
        let result = module.window.start(Operation { completion, ..operation });
        *handle = this.cast();
        if !matches!(result, Ok(false)) {
            on_complete(request);
        }
        result.map(drop).inspect_err(|_| _ = ((*this).base.free)(handle))
    }
}

/// The arguments of any operation.
#[derive(Clone, Copy)]
struct Arguments {
    action: Action<'static>,
    operand: Option<Triple>,
    result: Option<Triple>,
    target: TargetArguments,
}

impl Arguments {
    /// Fails with the first error of `convert`.
    #[inline(always)]
    fn to_operation<E>(self, convert: impl Fn(Triple) -> Result<Buffer, E>) -> Result<Operation<'static>, E> {
        let Self { action, target: (rank, displacement, count, datatype), .. } = self;
        let operand = if let Some(operand) = self.operand { convert(operand)? } else { Buffer::EMPTY };
        let result = if let Some(result) = self.result { Some(convert(result)?) } else { None };
        let target = convert((ptr::null(), count, datatype))?;
        Ok(Operation { action, operand, result, rank: rank as usize, displacement, target, completion: None })
    }
}

/// This instance of `Window::start` knows that its buffers are contiguous, which halves its instructions.
///
/// # Safety
/// The arguments are those of one of Open MPI's calls, and the operand is in the format that the action expects.
#[inline(always)]
unsafe fn start((name, raw): (&str, *mut abi::Window), arguments: Arguments, handle: Option<Handle>) -> c_int {
    // SAFETY: the caller guarantees the arguments.
    unsafe {
        let module = get_module(raw);
        let convertor = module.common_module.convertor();
        let operation = arguments.to_operation(
            #[inline(always)]
            |(base, count, datatype)| convertor.try_contiguous_buffer(base, count, Datatype(datatype.cast())).ok_or(()),
        );
        match (operation, handle) {
            (Ok(operation), None) => match module.window.start(operation) {
                Ok(_) => SUCCESS,
                Err(error) => to_window_error_class(name, error),
            },
            _ => start_general((name, raw), &{ arguments }, handle),
        }
    }
}

/// # Safety
/// As for [`start`].
#[inline(never)]
unsafe fn start_general((name, raw): (&str, *mut abi::Window), arguments: &Arguments, handle: Option<Handle>) -> c_int {
    // SAFETY: the caller guarantees the arguments.
    unsafe {
        let module = get_module(raw);
        let convertor = module.common_module.convertor();
        let operation =
            arguments.to_operation(|(base, count, datatype)| convertor.buffer(base, count, Datatype(datatype.cast())));
        let result = operation.map_err(Error::Common).and_then(|operation| match handle {
            Some(handle) => start_request(raw, operation, handle),
            None => module.window.start(operation).map(drop),
        });
        result.map_or_else(|error| to_window_error_class(name, error), |()| SUCCESS)
    }
}

/// `handle` is uninitialized unless `HAS_REQUEST`.
#[inline(always)]
fn select_handle<const HAS_REQUEST: bool>(handle: std::mem::MaybeUninit<Handle>) -> Option<Handle> {
    // SAFETY: Open MPI passes the last argument of a request-based call.
    HAS_REQUEST.then(|| unsafe { handle.assume_init() })
}

pub unsafe extern "C" fn put<T: CallTypes, const HAS_REQUEST: bool>(
    base: *const u8,
    count: T::Count,
    datatype: *mut abi::Datatype,
    rank: c_int,
    displacement: isize,
    target_count: T::Count,
    target_datatype: *mut abi::Datatype,
    raw: *mut abi::Window,
    handle: std::mem::MaybeUninit<Handle>,
) -> c_int {
    let (name, target) = (
        if HAS_REQUEST { "MPI_Rput" } else { "MPI_Put" },
        (rank, displacement, target_count.to_usize(), target_datatype),
    );
    let arguments =
        Arguments { action: Action::Put, operand: Some((base, count.to_usize(), datatype)), result: None, target };
    // SAFETY: Open MPI passes valid handles and buffers.
    unsafe { start((name, raw), arguments, select_handle::<HAS_REQUEST>(handle)) }
}

pub unsafe extern "C" fn get<T: CallTypes, const HAS_REQUEST: bool>(
    base: *const u8,
    count: T::Count,
    datatype: *mut abi::Datatype,
    rank: c_int,
    displacement: isize,
    target_count: T::Count,
    target_datatype: *mut abi::Datatype,
    raw: *mut abi::Window,
    handle: std::mem::MaybeUninit<Handle>,
) -> c_int {
    let (name, target) = (
        if HAS_REQUEST { "MPI_Rget" } else { "MPI_Get" },
        (rank, displacement, target_count.to_usize(), target_datatype),
    );
    let arguments =
        Arguments { action: Action::Get, operand: None, result: Some((base, count.to_usize(), datatype)), target };
    // SAFETY: Open MPI passes valid handles and buffers.
    unsafe { start((name, raw), arguments, select_handle::<HAS_REQUEST>(handle)) }
}

/// # Safety
/// The arguments are those of one of Open MPI's calls.
#[inline(always)]
unsafe fn start_accumulate(
    (name, raw): (&str, *mut abi::Window),
    op: *mut Op,
    (operand, result): (Triple, Option<Triple>),
    target: TargetArguments,
    handle: Option<Handle>,
) -> c_int {
    // SAFETY: the caller guarantees the arguments. `MPI_NO_OP` ignores those of the operand.
    unsafe {
        match make_action(op, target.3) {
            // A separate instance for the common action.
            Some(action @ Action::Reduce { .. }) => {
                start((name, raw), Arguments { action, operand: Some(operand), result, target }, handle)
            }
            Some(action) => {
                let operand = (!matches!(action, Action::AtomicGet { .. })).then_some(operand);
                start((name, raw), Arguments { action, operand, result, target }, handle)
            }
            None => reject_operation(name),
        }
    }
}

pub unsafe extern "C" fn accumulate<T: CallTypes, const HAS_REQUEST: bool>(
    base: *const u8,
    count: T::Count,
    datatype: *mut abi::Datatype,
    rank: c_int,
    displacement: isize,
    target_count: T::Count,
    target_datatype: *mut abi::Datatype,
    op: *mut Op,
    raw: *mut abi::Window,
    handle: std::mem::MaybeUninit<Handle>,
) -> c_int {
    let name = if HAS_REQUEST { "MPI_Raccumulate" } else { "MPI_Accumulate" };
    let (buffers, target) =
        (((base, count.to_usize(), datatype), None), (rank, displacement, target_count.to_usize(), target_datatype));
    // SAFETY: Open MPI passes valid handles and buffers.
    unsafe { start_accumulate((name, raw), op, buffers, target, select_handle::<HAS_REQUEST>(handle)) }
}

pub unsafe extern "C" fn get_accumulate<T: CallTypes, const HAS_REQUEST: bool>(
    base: *const u8,
    count: T::Count,
    datatype: *mut abi::Datatype,
    result_base: *const u8,
    result_count: T::Count,
    result_datatype: *mut abi::Datatype,
    rank: c_int,
    displacement: isize,
    target_count: T::Count,
    target_datatype: *mut abi::Datatype,
    op: *mut Op,
    raw: *mut abi::Window,
    handle: std::mem::MaybeUninit<Handle>,
) -> c_int {
    let name = if HAS_REQUEST { "MPI_Rget_accumulate" } else { "MPI_Get_accumulate" };
    let buffers = ((base, count.to_usize(), datatype), Some((result_base, result_count.to_usize(), result_datatype)));
    let target = (rank, displacement, target_count.to_usize(), target_datatype);
    // SAFETY: Open MPI passes valid handles and buffers.
    unsafe { start_accumulate((name, raw), op, buffers, target, select_handle::<HAS_REQUEST>(handle)) }
}

pub unsafe extern "C" fn fetch_and_op(
    base: *const u8,
    result: *const u8,
    datatype: *mut abi::Datatype,
    rank: c_int,
    displacement: isize,
    op: *mut Op,
    raw: *mut abi::Window,
) -> c_int {
    let buffers = ((base, 1, datatype), Some((result, 1, datatype)));
    // SAFETY: Open MPI passes valid handles and buffers.
    unsafe { start_accumulate(("MPI_Fetch_and_op", raw), op, buffers, (rank, displacement, 1, datatype), None) }
}

pub unsafe extern "C" fn compare_and_swap(
    new: *mut u8,
    expected: *mut u8,
    result: *const u8,
    datatype: *mut abi::Datatype,
    rank: c_int,
    displacement: isize,
    raw: *mut abi::Window,
) -> c_int {
    const NAME: &str = "MPI_Compare_and_swap";
    // SAFETY: Open MPI passes valid handles and buffers, and the values have the datatype's size.
    unsafe {
        let (len, convertor) = ((*datatype).size, get_module(raw).common_module.convertor());
        let is_plain = convertor
            .buffer(ptr::null(), 1, Datatype(datatype.cast()))
            .is_ok_and(|element| element.as_contiguous() == Some(ptr::null_mut()));
        if len > MAX_SWAPPED_BYTES || !is_plain {
            log_error(format_args!("{NAME}: datatype is not a predefined integer, logical or byte type"));
            return ERR_TYPE;
        }
        let mut bytes = std::mem::MaybeUninit::<[u8; 2 * MAX_SWAPPED_BYTES]>::uninit();
        let operand = Buffer::contiguous(bytes.as_mut_ptr().cast(), 2 * len);
        let copy = |[expected, new]: [Buffer; 2]| {
            expected.copy_to(&operand);
            new.copy_to(&operand.slice(len..2 * len));
        };
        let [expected, new] = [Buffer::contiguous(expected, len), Buffer::contiguous(new, len)];
        match get_module(raw).common_module.gpu() {
            None => copy([expected, new]),
            Some(_) => Gpu::with_host_buffers([(expected, Access::Read), (new, Access::Read)], copy),
        }
        let (result, target) =
            (Some(Buffer::contiguous(result.cast_mut(), len)), Buffer::contiguous(ptr::null_mut(), len));
        let (action, rank) = (Action::CompareAndSwap, rank as usize);
        match get_module(raw).window.start(Operation {
            action,
            operand,
            result,
            rank,
            displacement,
            target,
            completion: None,
        }) {
            Ok(_) => SUCCESS,
            Err(error) => to_window_error_class(NAME, error),
        }
    }
}
