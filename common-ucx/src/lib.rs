//! What tandem's components share: one UCP worker, the channel, the convertor and the free lists.
//!
//! A runtime implements [`Runtime`] and opens one [`CommonModule`]. Components reach everything through the common module.

pub mod abort;
mod block_pool;
mod buffer;
mod channel;
mod common_module;
mod compiled_datatype;
mod config;
mod convertor;
mod counters;
pub mod devices;
mod envelope;
pub mod environment;
mod error;
mod events;
mod external_libraries;
mod float_traps;
pub mod gpu;
mod group;
pub mod hooks;
mod idle_backoff;
pub mod library;
pub mod list;
mod lock;
mod modex;
mod options;
mod oversubscription;
mod peer;
mod process;
mod progress_thread;
mod rank_list;
mod reduction;
mod registration;
mod request;
mod runtime;
mod scratch;
pub mod settings;
mod signal_notice;
mod sync;
mod ucp;
mod ucp_datatype;
mod wait_table;
mod worker;

pub use buffer::Buffer;
pub use channel::{
    Channel, CopyCompletion, Message, ProbeMode, ReceiveHandler, Registration, RemoteKey, SMALL_MESSAGE_BYTES, Service,
    ServicePoll,
};
pub use common_module::CommonModule;
pub use compiled_datatype::{CompiledDatatype, Retained};
pub use convertor::Convertor;
pub use counters::{Counters, MessageCounts, OneSidedCounts, ProgressThreadCounts, ScalarCounter, ShapeCount};
pub use envelope::{Envelope, HandlerId};
pub use error::{Error, Result};
pub use external_libraries::{ExternalLibraries, ProgressHook};
pub use float_traps::with_float_traps_masked;
pub use group::{Group, Members};
pub use lock::is_background_thread;
pub use modex::Scope;
pub use options::Options;
pub use peer::Peer;
pub use process::Process;
pub use rank_list::RankList;
pub use reduction::{Builtin, Reduction};
pub use request::{Callback, Outcome, ReduceOnReceive, Request, RequestSlot, SendOptions};
pub use runtime::{Datatype, Description, Operator, PeerName, Runtime};
pub use scratch::Scratch;
pub use signal_notice::SignalThread;
pub use sync::{Counter, Threading, get_thread_id};
pub use ucp::get_status;
pub use wait_table::{PolledWait, WaitTableLocation};
pub use worker::Worker;
