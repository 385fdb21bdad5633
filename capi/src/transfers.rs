//! The callbacks of a [`tandem_table`] that send and receive on tandem's channel.

use std::ffi::c_void;
use std::mem::transmute;

use tandem_common_ucx::{Buffer, CommonModule, Datatype, Operator};
use tandem_pml_ucx::{ExternalTransfer, ReceiveReduction};
use tandem_standalone::{self as standalone, Result};

use crate::checks::{check_non_null, check_region};
use crate::handles::{RuntimeHandles, get_communicator};
use crate::status::{convert_errors, tandem_status};
use crate::table::*;

fn to_pointer(transfer: Option<ExternalTransfer>) -> *mut tandem_transfer {
    // SAFETY: a transfer is a pointer that is not null.
    unsafe { transmute::<Option<ExternalTransfer>, *mut tandem_transfer>(transfer) }
}

/// # Safety
/// `transfer` is from [`to_pointer`].
unsafe fn from_pointer(transfer: *mut tandem_transfer) -> Option<ExternalTransfer> {
    // SAFETY: this undoes `to_pointer`.
    unsafe { transmute::<*mut tandem_transfer, Option<ExternalTransfer>>(transfer) }
}

/// # Safety
/// `datatype` is null or valid.
#[inline(always)]
unsafe fn check_buffer<H: RuntimeHandles>(
    common_module: &CommonModule,
    (base, count, datatype): (*const c_void, usize, *mut c_void),
    parameter: &str,
) -> Result<Buffer> {
    let datatype = Datatype(check_non_null(datatype, "datatype")?.as_ptr());
    // SAFETY: the caller guarantees the datatype.
    let element = unsafe {
        H::check_datatype(common_module, datatype)?;
        common_module.convertor().convert(datatype)?
    };
    Ok(check_region(base, count, element, parameter)?.buffer()?)
}

pub unsafe extern "C" fn start_send<H: RuntimeHandles>(
    group: *const tandem_group,
    buffer: *const c_void,
    count: usize,
    datatype: *mut c_void,
    destination: u32,
    tag: u64,
    transfer: *mut *mut tandem_transfer,
) -> tandem_status {
    // SAFETY: the caller passes the `group` of a valid table, a valid buffer and a writable `transfer`.
    convert_errors("tandem_table.start_send", || unsafe {
        let (communicator, result) = (get_communicator(group)?, check_non_null(transfer, "transfer")?);
        standalone::check_rank(destination, communicator.group().size(), "destination")?;
        let buffer = check_buffer::<H>(communicator.common_module(), (buffer, count, datatype), "buffer")?;
        let sender = (communicator.group(), communicator.rank());
        result.write(to_pointer(ExternalTransfer::start_send(sender, destination as usize, tag, &buffer)));
        Ok(())
    })
}

/// # Safety
/// The arguments are those of `start_receive`, and `get_operands` returns valid ones.
#[inline(never)]
unsafe fn start_any_receive<H: RuntimeHandles>(
    group: *const tandem_group,
    elements: (*const c_void, usize, *mut c_void),
    (source, tag): (u32, u64),
    transfer: *mut *mut tandem_transfer,
    get_operands: impl FnOnce(&CommonModule) -> Result<Option<ReceiveReduction>>,
) -> Result<()> {
    // SAFETY: the caller guarantees the arguments.
    unsafe {
        let (communicator, result) = (get_communicator(group)?, check_non_null(transfer, "transfer")?);
        standalone::check_rank(source, communicator.group().size(), "source")?;
        let buffer = check_buffer::<H>(communicator.common_module(), elements, "buffer")?;
        let operands = get_operands(communicator.common_module())?;
        result.write(to_pointer(Some(ExternalTransfer::start_receive(
            communicator.group(),
            source as usize,
            tag,
            &buffer,
            operands,
        ))));
    }
    Ok(())
}

/// Posts a receive with valid arguments and a cached, contiguous datatype. Otherwise has no effect.
///
/// # Safety
/// The arguments are those of `start_receive`.
#[inline(always)]
unsafe fn try_post_receive<H: RuntimeHandles>(
    group: *const tandem_group,
    (base, count, datatype): (*const c_void, usize, *mut c_void),
    (source, tag): (u32, u64),
) -> Option<ExternalTransfer> {
    (!group.is_null() && !base.is_null() && !datatype.is_null()).then_some(())?;
    // SAFETY: the caller guarantees the arguments.
    unsafe {
        let (group, datatype) = (get_communicator(group).ok()?.group(), Datatype(datatype));
        ((source as usize) < group.size()).then_some(())?;
        H::check_datatype(group.common_module(), datatype).ok()?;
        let buffer = group.common_module().convertor().try_contiguous_buffer(base.cast(), count, datatype)?;
        ExternalTransfer::try_post_receive(group, source as usize, tag, &buffer)
    }
}

pub unsafe extern "C" fn start_receive<H: RuntimeHandles>(
    group: *const tandem_group,
    buffer: *mut c_void,
    count: usize,
    datatype: *mut c_void,
    source: u32,
    tag: u64,
    transfer: *mut *mut tandem_transfer,
) -> tandem_status {
    // SAFETY: the caller passes the `group` of a valid table, a valid buffer and a writable `transfer`.
    convert_errors("tandem_table.start_receive", || unsafe {
        let (elements, result) = ((buffer.cast_const(), count, datatype), check_non_null(transfer, "transfer")?);
        match try_post_receive::<H>(group, elements, (source, tag)) {
            None => start_any_receive::<H>(group, elements, (source, tag), transfer, |_| Ok(None))?,
            posted => result.write(to_pointer(posted)),
        }
        Ok(())
    })
}

pub unsafe extern "C" fn start_reducing_receive<H: RuntimeHandles>(
    group: *const tandem_group,
    op: *mut c_void,
    operand: *const c_void,
    buffer: *mut c_void,
    count: usize,
    datatype: *mut c_void,
    source: u32,
    tag: u64,
    transfer: *mut *mut tandem_transfer,
) -> tandem_status {
    // SAFETY: as in `start_receive`, with a valid `op` and `operand`. The datatype is checked before the closure runs.
    convert_errors("tandem_table.start_reducing_receive", || unsafe {
        start_any_receive::<H>(group, (buffer, count, datatype), (source, tag), transfer, |common_module| {
            let operator = Operator(check_non_null(op, "op")?.as_ptr());
            let reduction = H::create_reduction(common_module, operator, Datatype(datatype))?;
            let operand = check_region(operand, count, reduction.element, "operand")?.buffer()?;
            Ok(Some(ReceiveReduction { reduction, operand }))
        })
    })
}

pub unsafe extern "C" fn test_transfer(transfer: *mut tandem_transfer) -> bool {
    // SAFETY: the caller passes null, or a transfer that it has not finished.
    unsafe { from_pointer(transfer).is_none_or(|transfer| transfer.poll(false)) }
}

pub unsafe extern "C" fn cancel_transfer(transfer: *mut tandem_transfer) {
    // SAFETY: the caller passes null, or a transfer that it has not finished.
    unsafe { from_pointer(transfer).into_iter().for_each(|transfer| transfer.cancel()) }
}

pub unsafe extern "C" fn finish_transfer(transfer: *mut tandem_transfer) -> tandem_status {
    // SAFETY: the caller passes null, or a transfer that it has not finished.
    convert_errors("tandem_table.finish_transfer", || unsafe {
        Ok(from_pointer(transfer).map_or(Ok(()), |transfer| transfer.finish())?)
    })
}
