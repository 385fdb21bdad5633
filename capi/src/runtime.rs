//! Opens and closes a standalone runtime, which does not use Open MPI.

use std::ffi::{OsStr, c_char, c_int, c_void};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::ptr;

use tandem_common_ucx::{CommonModule, Datatype, Operator, Reduction, Threading};
use tandem_standalone::{self as standalone, Config, Error, Result, Session};

use crate::callbacks;
use crate::checks::{check_array, check_non_null, check_some, read_optional_c_string};
use crate::handles::RuntimeHandles;
use crate::status::{catch_errors, convert_errors, tandem_status};
use crate::struct_size::CallerStruct;
use crate::table::tandem_table;

/// One rank's handle to all ranks of a job.
///
/// Unless it was opened with `threads`, only one thread at a time may use it and the objects created from it. Every
/// rank calls the collectives in the same order and the same mode, and never from two threads concurrently.
///
/// A collective is blocking if `request` is null. Otherwise it is nonblocking: you own `*request` until `tandem_wait`,
/// and must not access the buffers until then. Datatypes, operators and arrays of counts may be freed as soon as the
/// call returns.
pub struct tandem_runtime(Session);

/// A field that is zero has its default value. The callbacks must stay valid until the runtime is closed.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct tandem_config {
    pub struct_size: usize,
    pub rank: u32,
    /// The number of ranks in the job.
    pub ranks: u32,
    /// An out-of-band allgather: it writes the `bytes` at `send` of every rank to `receive` in rank order, and returns
    /// 0. Only opening and closing call it, on the calling thread. It must not call tandem on this runtime.
    pub exchange: Option<
        unsafe extern "C" fn(user: *mut c_void, send: *const c_void, receive: *mut c_void, bytes: usize) -> c_int,
    >,
    /// Optional: your runtime's progress function, which a waiting thread calls periodically.
    pub progress: Option<unsafe extern "C" fn(user: *mut c_void)>,
    /// Passed to both callbacks.
    pub user: *mut c_void,
    /// Whether multiple threads may call tandem concurrently.
    pub threads: bool,
    /// Ranks with the same host name communicate through shared memory. The default is the system's host name.
    pub host: *const c_char,
    /// The directory of UCX and UCC, used unless the process has already loaded them. The default is the dynamic
    /// loader's search path, then the prefix of a `ucx_info` on PATH, then the private installation of `tandem demo`.
    pub library_folder: *const c_char,
    /// `setting_count` strings of the form NAME=VALUE, such as "transports=rc,sm,self" or "ucx=RNDV_THRESH=64k".
    /// "ucx" and "ucc" may be repeated.
    pub settings: *const *const c_char,
    pub setting_count: usize,
}

/// # Safety
/// `runtime` is null or open.
#[inline]
pub unsafe fn get_session<'a>(runtime: *const tandem_runtime) -> Result<&'a Session> {
    // SAFETY: the caller guarantees that a non-null `runtime` is open.
    Ok(&unsafe { check_non_null(runtime, "runtime")?.as_ref() }.0)
}

/// # Safety
/// The strings in `c_config` are null or NUL-terminated, and `settings` has `setting_count` entries.
unsafe fn parse_config(c_config: &tandem_config) -> Result<Config> {
    let mut config = Config::new(c_config.rank, c_config.ranks);
    // SAFETY: the caller guarantees the strings and the array length, and each string is copied before returning.
    unsafe {
        config.host = read_optional_c_string(c_config.host).map(|host| host.to_string_lossy().into_owned());
        config.library_folder = read_optional_c_string(c_config.library_folder)
            .map(|directory| OsStr::from_bytes(directory.to_bytes()).into());
        for &setting in check_array(c_config.settings, c_config.setting_count, "settings")? {
            let setting = check_some(read_optional_c_string(setting), "settings[i]")?.to_string_lossy();
            let malformed = || Error::Argument(format!("`settings` contains `{setting}`; expected NAME=VALUE"));
            let (name, value) = setting.split_once('=').ok_or_else(malformed)?;
            config.set(name, value)?;
        }
    }
    Ok(config)
}

/// Collective: creates the worker and exchanges addresses. You own `*runtime` until `tandem_runtime_close`. An error on
/// one rank fails the call on all ranks, unless that rank's `struct_size`, `ranks` or `exchange` is invalid. The call
/// sets environment variables for UCX and UCC, so no other thread may modify the environment meanwhile.
///
/// # Safety
/// The strings in `config` are valid during the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_runtime_open(
    config: *const tandem_config,
    runtime: *mut *mut tandem_runtime,
) -> tandem_status {
    // SAFETY: the caller passes a valid `config` and a writable `runtime`, keeps the callbacks valid until it closes
    // the runtime, and obeys the thread level in `config`.
    catch_errors("tandem_runtime_open", || unsafe {
        let config = CallerStruct::new(config, "config")?.read();
        let (allgather, user, rank_count) =
            (check_some(config.exchange, "config->exchange")?, config.user, config.ranks);
        let exchange = move |send: &[u8]| {
            let mut receive = Vec::new();
            receive.try_reserve_exact(send.len() * rank_count as usize)?;
            receive.resize(send.len() * rank_count as usize, 0);
            match allgather(user, send.as_ptr().cast(), receive.as_mut_ptr().cast(), send.len()) {
                0 => Ok(receive),
                code => Err(io::Error::other(format!("`exchange` returned {code}; expected 0"))),
            }
        };
        let address = user.expose_provenance();
        let progress_callback =
            config.progress.map(|callback| Box::new(move || callback(ptr::with_exposed_provenance_mut(address))) as _);
        let threading = if config.threads { Threading::Multiple } else { Threading::Serialized };
        let (result, config) =
            match check_non_null(runtime, "runtime").and_then(|result| Ok((result, parse_config(&config)?))) {
                Ok(arguments) => arguments,
                Err(cause) => return Err(Session::fail_join(config.rank, rank_count, Box::new(exchange), cause)),
            };
        let session = Session::join(config, Box::new(exchange), progress_callback, threading)?;
        result.write(Box::into_raw(Box::new(tandem_runtime(session))));
        Ok(())
    })
}

/// Collective: delivers the messages in flight and closes the connections. Frees `runtime` even if it fails.
///
/// # Safety
/// Every request has been waited for, and no other thread uses the runtime. Its datatypes may afterwards only be freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_runtime_close(runtime: *mut tandem_runtime) -> tandem_status {
    // SAFETY: `tandem_runtime_open` boxed `runtime`, and the caller guarantees that nothing else uses it.
    convert_errors("tandem_runtime_close", || unsafe {
        Box::from_non_null(check_non_null(runtime, "runtime")?).0.leave()
    })
}

struct Standalone;

impl RuntimeHandles for Standalone {
    #[inline]
    unsafe fn create_reduction(_: &CommonModule, operator: Operator, datatype: Datatype) -> Result<Reduction> {
        // SAFETY: a standalone runtime's handles point to `standalone::Operator` and `standalone::Datatype`.
        unsafe { (*operator.0.cast::<standalone::Operator>()).create_reduction(&*datatype.0.cast()) }
    }

    #[inline]
    unsafe fn check_datatype(common_module: &CommonModule, datatype: Datatype) -> Result<()> {
        // SAFETY: a standalone runtime's datatype handles point to `standalone::Datatype`.
        unsafe { &*datatype.0.cast::<standalone::Datatype>() }.check_owner(common_module)
    }
}

/// Fills `table` for a collective library. The call is local.
///
/// # Safety
/// `runtime` is open, and the table is used only while it is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_runtime_table(
    runtime: *const tandem_runtime,
    table: *mut tandem_table,
) -> tandem_status {
    // SAFETY: the caller passes an open `runtime` and a writable `table`.
    catch_errors("tandem_runtime_table", || unsafe {
        CallerStruct::new(table, "table")?
            .write(callbacks::create_table::<Standalone>(get_session(runtime)?.collectives()));
        Ok(())
    })
}
