//! The callbacks in a [`tandem_table`]. The comment on each field there is the callback's contract.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr;

use tandem_coll_ucc::Communicator;
use tandem_common_ucx::gpu::{Access, Gpu};
use tandem_common_ucx::list::Handle;
use tandem_common_ucx::{
    self as common, Buffer, CommonModule, CompiledDatatype, Datatype, Operator, ProgressHook, Request, Retained,
    Threading,
};
use tandem_standalone::{self as standalone, Result, TagRange, make_argument_error};
use ucx1_sys::{ucp_context, ucp_ep, ucp_worker};

use crate::checks::{check_non_null, check_region, check_some};
use crate::handles::{RuntimeHandles, get_communicator};
use crate::status::{self, catch_errors, convert_errors, tandem_status};
use crate::struct_size::CallerStruct;
use crate::table::*;
use crate::{stream, transfers};

pub fn create_table<H: RuntimeHandles>(communicator: &Communicator) -> tandem_table {
    tandem_table {
        struct_size: size_of::<tandem_table>(),
        group: ptr::from_ref(communicator).cast(),
        rank: communicator.rank() as u32,
        ranks: communicator.group().size() as u32,
        threads: communicator.common_module().options().threading == Threading::Multiple,
        last_error: status::tandem_last_error,
        worker,
        endpoint,
        reserve_tags,
        convert: convert::<H>,
        retain,
        release,
        pack,
        unpack,
        copy,
        reduce: reduce::<H>,
        take_request,
        take_persistent_request,
        return_request,
        progress,
        wait,
        add_progress,
        remove_progress,
        set_stream: stream::set_stream,
        unset_stream: stream::unset_stream,
        context,
        start_send: transfers::start_send::<H>,
        start_receive: transfers::start_receive::<H>,
        start_reducing_receive: transfers::start_reducing_receive::<H>,
        test_transfer: transfers::test_transfer,
        cancel_transfer: transfers::cancel_transfer,
        finish_transfer: transfers::finish_transfer,
    }
}

/// # Safety
/// `layout` is null, or comes from `convert` and is still valid.
#[inline]
unsafe fn get_compiled_datatype(layout: *const tandem_layout) -> Result<Handle<CompiledDatatype>> {
    // SAFETY: `convert` made `layout` from a compiled datatype.
    Ok(unsafe { Handle::new(check_non_null(layout, "layout")?.cast()) })
}

fn share_worker(common_module: &CommonModule) -> Result<()> {
    if common_module.threading() != common_module.options().threading {
        let cause = "the worker was created without thread support; request MPI_THREAD_MULTIPLE in the first session";
        Err(common::Error::Unsupported(cause.into()))?;
    }
    common_module.share_worker();
    Ok(())
}

unsafe extern "C" fn worker(group: *const tandem_group, worker: *mut *mut ucp_worker) -> tandem_status {
    // SAFETY: the caller passes the `group` of a valid table, and a writable `worker`.
    catch_errors("tandem_table.worker", || unsafe {
        let (common_module, result) = (get_communicator(group)?.common_module(), check_non_null(worker, "worker")?);
        share_worker(common_module).map(|()| result.write(common_module.worker().raw()))
    })
}

unsafe extern "C" fn context(group: *const tandem_group, context: *mut *mut ucp_context) -> tandem_status {
    // SAFETY: the caller passes the `group` of a valid table, and a writable `context`.
    catch_errors("tandem_table.context", || unsafe {
        let (common_module, result) = (get_communicator(group)?.common_module(), check_non_null(context, "context")?);
        share_worker(common_module).map(|()| result.write(common_module.worker().context()))
    })
}

unsafe extern "C" fn endpoint(group: *const tandem_group, rank: u32, endpoint: *mut *mut ucp_ep) -> tandem_status {
    // SAFETY: the caller passes the `group` of a valid table, and a writable `endpoint`.
    catch_errors("tandem_table.endpoint", || unsafe {
        let (group, result) = (get_communicator(group)?.group(), check_non_null(endpoint, "endpoint")?);
        standalone::check_rank(rank, group.size(), "rank")?;
        share_worker(group.common_module())?;
        result.write(group.common_module().endpoint(group.peer(rank as usize))?);
        Ok(())
    })
}

unsafe extern "C" fn reserve_tags(group: *const tandem_group, tags: *mut tandem_tags) -> tandem_status {
    // SAFETY: the caller passes the `group` of a valid table, and a writable `tags`.
    convert_errors("tandem_table.reserve_tags", || unsafe {
        let result = CallerStruct::new(tags, "tags")?;
        let TagRange { base, mask } = standalone::reserve_tags(get_communicator(group)?)?;
        result.write(tandem_tags { struct_size: size_of::<tandem_tags>(), base, mask });
        Ok(())
    })
}

unsafe extern "C" fn convert<H: RuntimeHandles>(
    group: *const tandem_group,
    datatype: *mut c_void,
    conversion: *mut tandem_conversion,
) -> tandem_status {
    // SAFETY: the caller passes the `group` of a valid table, a valid `datatype` and a writable `conversion`.
    catch_errors("tandem_table.convert", || unsafe {
        let (common_module, result) =
            (get_communicator(group)?.common_module(), CallerStruct::new(conversion, "conversion")?);
        let datatype = Datatype(check_non_null(datatype, "datatype")?.as_ptr());
        H::check_datatype(common_module, datatype)?;
        let compiled = common_module.convertor().convert(datatype)?;
        let ((ucp_datatype, ucp_offset), plan) = (compiled.ucp_datatype(common_module.worker())?, compiled.plan());
        result.write(tandem_conversion {
            struct_size: size_of::<tandem_conversion>(),
            layout: compiled.as_ptr().cast(),
            ucp_datatype,
            ucp_offset,
            size: plan.size(),
            extent: plan.extent(),
            true_lower_bound: plan.true_bounds().start,
            true_upper_bound: plan.true_bounds().end,
            contiguous: plan.contiguous_offset(2).is_some(),
        });
        Ok(())
    })
}

unsafe extern "C" fn retain(layout: *const tandem_layout) -> tandem_status {
    // SAFETY: the caller passes a `layout` from `convert` that is still valid.
    catch_errors("tandem_table.retain", || unsafe {
        get_compiled_datatype(layout)
            .map(|compiled| _ = ManuallyDrop::new(Retained::new(compiled, Threading::Multiple)))
    })
}

unsafe extern "C" fn release(layout: *const tandem_layout) -> tandem_status {
    // SAFETY: the caller gives up the reference that `retain` counted.
    catch_errors("tandem_table.release", || unsafe {
        get_compiled_datatype(layout).map(|compiled| drop(Retained::adopt(compiled)))
    })
}

/// # Safety
/// `range` is null, or points to a struct whose `layout` is null or valid.
#[inline]
unsafe fn check_range(range: *const tandem_range, bytes: usize, parameter: &str) -> Result<Buffer> {
    // SAFETY: the caller guarantees that `range` and its `layout` are valid unless they are null.
    let (buffer, offset) = unsafe {
        let tandem_range { layout, base, count, offset, .. } = CallerStruct::new(range, parameter)?.read();
        (check_region(base, count, get_compiled_datatype(layout)?, "base")?.buffer()?, offset)
    };
    let len = buffer.len();
    let out_of_range = || {
        make_argument_error(format_args!(
            "`bytes` is {bytes} and `{parameter}->offset` is {offset}; expected a sum of at most {len}, the packed size"
        ))
    };
    Ok(buffer.slice(offset..offset.checked_add(bytes).filter(|&end| end <= len).ok_or_else(out_of_range)?))
}

#[inline]
fn check_packed_buffer(packed: *const c_void, bytes: usize) -> Result<Buffer> {
    Ok(if bytes == 0 {
        Buffer::EMPTY
    } else {
        Buffer::contiguous(check_non_null(packed, "packed")?.as_ptr().cast(), bytes)
    })
}

unsafe extern "C" fn pack(source: *const tandem_range, packed: *mut c_void, bytes: usize) -> tandem_status {
    // SAFETY: the caller passes a readable `source`, and `bytes` writable bytes at `packed`.
    catch_errors("tandem_table.pack", || unsafe {
        check_range(source, bytes, "source").and_then(|source| {
            check_packed_buffer(packed, bytes).map(|destination| Gpu::copy_after_stream(source, destination))
        })
    })
}

unsafe extern "C" fn unpack(destination: *const tandem_range, packed: *const c_void, bytes: usize) -> tandem_status {
    // SAFETY: the caller passes a writable `destination`, and `bytes` readable bytes at `packed`.
    catch_errors("tandem_table.unpack", || unsafe {
        check_range(destination, bytes, "destination").and_then(|destination| {
            check_packed_buffer(packed, bytes).map(|source| Gpu::copy_after_stream(source, destination))
        })
    })
}

unsafe extern "C" fn copy(
    source: *const tandem_range,
    destination: *const tandem_range,
    bytes: usize,
) -> tandem_status {
    // SAFETY: the caller passes a readable `source` and a writable `destination` that do not overlap.
    catch_errors("tandem_table.copy", || unsafe {
        check_range(source, bytes, "source").and_then(|source| {
            check_range(destination, bytes, "destination")
                .map(|destination| Gpu::copy_after_stream(source, destination))
        })
    })
}

unsafe extern "C" fn reduce<H: RuntimeHandles>(
    group: *const tandem_group,
    op: *mut c_void,
    datatype: *mut c_void,
    left: *const c_void,
    right: *mut c_void,
    count: usize,
) -> tandem_status {
    // SAFETY: the caller passes valid handles, and `count` elements at both `left` and `right`.
    catch_errors("tandem_table.reduce", || unsafe {
        let common_module = get_communicator(group)?.common_module();
        let (operator, datatype) =
            (Operator(check_non_null(op, "op")?.as_ptr()), Datatype(check_non_null(datatype, "datatype")?.as_ptr()));
        H::check_datatype(common_module, datatype)?;
        let reduction = H::create_reduction(common_module, operator, datatype)?;
        let left = check_region(left, count, reduction.element, "left")?.buffer()?;
        let right = check_region(right, count, reduction.element, "right")?.buffer()?;
        let operands = [(left, Access::Read), (right, Access::Update)];
        Ok(Gpu::with_host_buffers(operands, |[left, right]| reduction.apply(common_module, &left, &right, &right))?)
    })
}

/// A request's owner area while an external library owns the request.
#[repr(C)]
struct ExternalRequest {
    user_data: [u8; TANDEM_REQUEST_BYTES],
    /// The common module whose free list the request came from, or null after `return_request`.
    common_module: *const CommonModule,
    layout: Option<Retained>,
}

/// # Safety
/// `group` is null or from a valid table, `layout` is valid, and `request` is null or writable.
#[inline]
unsafe fn acquire_request(
    group: *const tandem_group,
    bytes: usize,
    layout: Option<Handle<CompiledDatatype>>,
    request: *mut *mut c_void,
) -> Result<()> {
    if bytes > TANDEM_REQUEST_BYTES {
        return Err(make_argument_error(format_args!("`bytes` is {bytes}; expected at most {TANDEM_REQUEST_BYTES}")));
    }
    // SAFETY: the pointers are valid as required above, and nothing else accesses the newly acquired request.
    unsafe {
        let (common_module, result) = (get_communicator(group)?.common_module(), check_non_null(request, "request")?);
        let external = common_module.get_request().owner_area::<ExternalRequest>();
        (&raw mut (*external).common_module).write(common_module);
        (&raw mut (*external).layout).write(layout.map(|layout| Retained::new(layout, Threading::Multiple)));
        result.write(external.cast());
    }
    Ok(())
}

unsafe extern "C" fn take_request(
    group: *const tandem_group,
    bytes: usize,
    request: *mut *mut c_void,
) -> tandem_status {
    // SAFETY: the caller passes the `group` of a valid table, and a writable `request`.
    catch_errors("tandem_table.take_request", || unsafe { acquire_request(group, bytes, None, request) })
}

unsafe extern "C" fn take_persistent_request(
    group: *const tandem_group,
    bytes: usize,
    layout: *const tandem_layout,
    request: *mut *mut c_void,
) -> tandem_status {
    // SAFETY: the caller passes the `group` of a valid table, a valid `layout` and a writable `request`.
    catch_errors("tandem_table.take_persistent_request", || unsafe {
        acquire_request(group, bytes, Some(get_compiled_datatype(layout)?), request)
    })
}

unsafe extern "C" fn return_request(group: *const tandem_group, request: *mut c_void) -> tandem_status {
    // SAFETY: `acquire_request` initialized the owner area, and the free list neither moves nor frees requests.
    catch_errors("tandem_table.return_request", || unsafe {
        let (common_module, external) = (
            get_communicator(group)?.common_module(),
            check_non_null(request, "request")?.cast::<ExternalRequest>().as_ptr(),
        );
        if !ptr::eq((*external).common_module, common_module) {
            return Err(make_argument_error("`request` was already returned, or belongs to another runtime"));
        }
        ((*external).common_module, (*external).layout) = (ptr::null(), None);
        common_module.release_request(Request::from_owner_area(external));
        Ok(())
    })
}

unsafe extern "C" fn progress(group: *const tandem_group) -> tandem_status {
    convert_errors("tandem_table.progress", || {
        // SAFETY: the caller passes the `group` of a valid table.
        let common_module = unsafe { get_communicator(group) }?.common_module();
        if common_module.progress() == 0 {
            common_module.runtime().progress();
        }
        Ok(())
    })
}

unsafe extern "C" fn wait(
    group: *const tandem_group,
    done: Option<unsafe extern "C" fn(*mut c_void) -> bool>,
    argument: *mut c_void,
) -> tandem_status {
    // SAFETY: the caller passes the `group` of a valid table, and a `done` that accepts `argument`.
    convert_errors("tandem_table.wait", || unsafe {
        let done = check_some(done, "done")?;
        get_communicator(group)?.common_module().wait_until(|| done(argument));
        Ok(())
    })
}

unsafe extern "C" fn add_progress(
    group: *const tandem_group,
    function: tandem_progress_fn,
    argument: *mut c_void,
) -> tandem_status {
    // SAFETY: the caller passes the `group` of a valid table.
    catch_errors("tandem_table.add_progress", || unsafe {
        let callback = ProgressHook { function: check_some(function, "function")?, argument };
        let added = get_communicator(group)?.common_module().external_libraries().add_hook(callback);
        added.ok_or_else(|| make_argument_error("`function` is already registered with this `argument`"))
    })
}

unsafe extern "C" fn remove_progress(
    group: *const tandem_group,
    function: tandem_progress_fn,
    argument: *mut c_void,
) -> tandem_status {
    catch_errors("tandem_table.remove_progress", || {
        let callback = ProgressHook { function: check_some(function, "function")?, argument };
        // SAFETY: the caller passes the `group` of a valid table.
        let removed = unsafe { get_communicator(group) }?.common_module().external_libraries().remove_hook(callback);
        removed.ok_or_else(|| make_argument_error("`function` is not registered with this `argument`"))
    })
}
