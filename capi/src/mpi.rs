//! Creates the callback table of an `MPI_Comm`.

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;

use libloading::os::unix::{Library, RTLD_NOW};
use tandem_common_ucx::{self as common, CommonModule, Datatype, Operator, Reduction};
use tandem_openmpi::external;
use tandem_standalone::{Result, make_argument_error};

use crate::callbacks;
use crate::checks::check_non_null;
use crate::handles::RuntimeHandles;
use crate::status::{catch_errors, set_last_error, tandem_status};
use crate::struct_size::CallerStruct;
use crate::table::tandem_table;

/// The type of `tandem_mpi_table`, for `dlsym(RTLD_DEFAULT, "tandem_mpi_table")` after `MPI_Init`.
pub type tandem_mpi_table_fn = unsafe extern "C" fn(mpi_comm: *mut c_void, table: *mut tandem_table) -> tandem_status;

struct OpenMpi;

impl RuntimeHandles for OpenMpi {
    unsafe fn create_reduction(_: &CommonModule, operator: Operator, datatype: Datatype) -> Result<Reduction> {
        // SAFETY: the caller guarantees a valid `MPI_Op` and a valid, non-null `MPI_Datatype`.
        Ok(unsafe { external::make_reduction(operator, datatype) }?)
    }

    #[inline]
    unsafe fn check_datatype(_: &CommonModule, datatype: Datatype) -> Result<()> {
        if external::is_null_datatype(datatype) {
            Err(make_argument_error("`datatype` is MPI_DATATYPE_NULL"))
        } else {
            Ok(())
        }
    }
}

/// Fills `table` for an intracommunicator of a running Open MPI job. The call is local, and any thread that may call
/// MPI may make it. Fails with `TANDEM_ERROR_UNAVAILABLE` if tandem is not the job's PML.
///
/// # Safety
/// `mpi_comm` is the `MPI_Comm` handle itself, not its address. You keep ownership of it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_mpi_table(mpi_comm: *mut c_void, table: *mut tandem_table) -> tandem_status {
    let mut forwarded = None;
    // SAFETY: the caller passes a valid `MPI_Comm` and a writable `table`. `dli_fname` names a loaded library.
    let status = catch_errors("tandem_mpi_table", || unsafe {
        let (comm, result) = (check_non_null(mpi_comm, "mpi_comm")?, CallerStruct::new(table, "table")?);
        let selected = find_shared_object(external::find_selected_library()?);
        // A program may link one copy of the library while Open MPI loads another, which owns the worker.
        if selected.dli_fbase != find_shared_object(find_shared_object as *const c_void).dli_fbase {
            let forward_result = forward_call(CStr::from_ptr(selected.dli_fname), mpi_comm, table);
            let missing_api_error = |cause| {
                common::Error::Unsupported(format!(
                    "the libtandem.so that Open MPI loaded has no C API: {}",
                    common::library::describe_error(&cause)
                ))
            };
            forwarded = Some(forward_result.map_err(missing_api_error)?);
            return Ok(());
        }
        match external::get_communicator(comm.as_ptr())? {
            None => return Err(make_argument_error("`mpi_comm` is MPI_COMM_NULL")),
            Some(communicator) if communicator.remote_group().is_some() => {
                return Err(make_argument_error("`mpi_comm` is an intercommunicator; expected an intracommunicator"));
            }
            Some(communicator) => result.write(callbacks::create_table::<OpenMpi>(communicator)),
        }
        Ok(())
    });
    forwarded.unwrap_or(status)
}

fn find_shared_object(code: *const c_void) -> libc::Dl_info {
    // SAFETY: a zeroed `Dl_info` is valid, and `dladdr` accepts any address.
    unsafe {
        let mut info = std::mem::zeroed();
        assert!(libc::dladdr(code, &mut info) != 0, "dladdr finds no shared object for a function's address");
        info
    }
}

/// # Safety
/// `file` is the path of a loaded copy of this library. The other arguments are as for [`tandem_mpi_table`].
unsafe fn forward_call(
    file: &CStr,
    mpi_comm: *mut c_void,
    table: *mut tandem_table,
) -> Result<tandem_status, libloading::Error> {
    // SAFETY: the types match both functions' declarations, and the library is linked with `nodelete`.
    unsafe {
        let library = Library::open(Some(OsStr::from_bytes(file.to_bytes())), RTLD_NOW | libc::RTLD_NOLOAD)?;
        let status = library.get::<tandem_mpi_table_fn>(b"tandem_mpi_table")?(mpi_comm, table);
        if status != tandem_status::TANDEM_OK {
            let message = library.get::<extern "C" fn() -> *const c_char>(b"tandem_last_error")?();
            set_last_error(status, &CStr::from_ptr(message).to_string_lossy());
        }
        Ok(status)
    }
}
