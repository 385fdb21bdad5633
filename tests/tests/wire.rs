//! The network wire format: handcrafted headers that a real UCP worker sends to its own channel.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use fastrand::Rng;
use tandem_common_ucx::list::Handle;
use tandem_common_ucx::settings::Settings;
use tandem_common_ucx::{
    Buffer, CommonModule, Datatype, Description, Envelope, Error, Group, HandlerId, Message, Operator, Options,
    PeerName, ReceiveHandler, Request, Result, Runtime, Threading, get_status,
};
use tandem_tests::{OPEN_MPI, acquire_job_lock};
use ucx1_sys::{UCS_INPROGRESS, UCS_OK, ucp_request_param_t};

const FIRST_SEQUENCE: u32 = u32::MAX - 99;
const HANDLERS: [HandlerId; 2] = [HandlerId::new(0), HandlerId::new(1)];
/// Large enough for UCP's rendezvous protocol.
static PAYLOAD: [u8; 1 << 20] = [0x5a; _];

/// The only reachable peer. Its modex data is that of this process.
const LOOPBACK_PEER: PeerName = PeerName(1 << 20);

/// A runtime with one process. Contains the modex data of that process.
struct SingleProcessRuntime(Arc<OnceLock<Vec<u8>>>);

impl Runtime for SingleProcessRuntime {
    fn get_modex_data(&self, name: PeerName) -> Result<Vec<u8>> {
        self.0.get().filter(|_| name == LOOPBACK_PEER).cloned().ok_or_else(|| Error::Runtime("no such peer".into()))
    }
    unsafe fn describe(&self, _: Datatype) -> Result<Description> {
        unreachable!("the tests send only contiguous bytes")
    }
    unsafe fn reduce(&self, _: Operator, _: Datatype, _: *const u8, _: *mut u8, _: usize) -> Result<()> {
        unreachable!("the tests send only contiguous bytes")
    }
}

/// A receive handler whose posted receives match any message, in posting order.
#[derive(Default)]
struct Queues {
    unexpected: Vec<Handle<Message>>,
    posted: VecDeque<Request>,
}

impl ReceiveHandler for Queues {
    fn find_posted(&mut self, _: Envelope) -> Option<Request> {
        self.posted.front().copied()
    }
    fn enqueue_unexpected(&mut self, message: Handle<Message>) {
        self.unexpected.push(message);
    }
    fn match_unexpected(&mut self, _: Envelope) -> Option<Handle<Message>> {
        None
    }
    fn enqueue_posted(&mut self, receive: Request) {
        self.posted.push_back(receive);
    }
    fn has_unexpected(&mut self, _: Envelope) -> bool {
        false
    }
    fn for_each_posted(&self, visit: &mut dyn FnMut(Request)) {
        self.posted.iter().copied().for_each(visit);
    }
    fn remove_posted(&mut self, receive: Request) {
        self.posted.retain(|&posted| posted != receive);
    }
}

/// Context, source, tag, sender, sequence, request, value, and the bytes of kind, handler id and flags. Context and
/// sender are two words each.
type Header = [u32; 10];

/// Builds the header of the message with the zero-based `index` in the sequence of `sender`.
fn build_header(sender: u32, index: u32, tag: u32) -> Header {
    [1, 0, 0, tag, sender, 0, FIRST_SEQUENCE.wrapping_add(index), 0, 0, 0]
}

struct Wire(&'static Arc<CommonModule>);

impl Wire {
    fn open() -> Self {
        Self::with_ucx("RNDV_THRESH=64k")
    }

    /// Over TCP, messages arrive while the channel polls. UCX's `self` transport delivers them inside the send call.
    fn over_tcp() -> Self {
        let wire = Self::with_ucx("TLS=tcp");
        wire.send(build_header(0, 0, 0), size_of::<Header>(), 0);
        wire.progress_until(|| !wire.drain_unexpected().is_empty());
        wire
    }

    /// The common module is never closed, because malformed messages leave transfers incomplete.
    fn with_ucx(parameters: &str) -> Self {
        let mut settings = Settings::default();
        settings.set("interface", "lo").and(settings.set("ucx", parameters)).unwrap();
        let options = Options {
            name: PeerName(0),
            host: "here".into(),
            node: 0,
            job_rank_count: 1,
            node_rank_count: 1,
            is_oversubscribed: false,
            threading: Threading::Serialized,
            library_directory: Some(OPEN_MPI.join("lib")),
            settings,
        };
        // SAFETY: only this thread uses the common module, and it never has two references to the channel at once.
        unsafe {
            let modex_data = Arc::new(OnceLock::new());
            let common = Box::leak(Box::new(
                CommonModule::open(Box::new(SingleProcessRuntime(modex_data.clone())), options).unwrap(),
            ));
            modex_data.get_or_init(|| common.encode_modex_data());
            HANDLERS.into_iter().for_each(|handler| common.channel().attach(handler, Queues::default()));
            Self(common)
        }
    }

    fn send(&self, header: Header, header_len: usize, payload_len: usize) {
        self.start_sending(header, header_len, payload_len);
        (0..20).for_each(|_| _ = self.0.progress());
    }

    fn start_sending(&self, header: Header, header_len: usize, payload_len: usize) {
        let (api, local_peer) = (self.0.worker().api(), Group::new(self.0.clone(), vec![PeerName(0)]).peer(0));
        let (endpoint, header) =
            (self.0.endpoint(local_peer).unwrap(), Box::leak(Box::new([header; 2])).as_ptr().cast());
        // SAFETY: the leaked header has at least `header_len` bytes, and the static payload at least `payload_len`.
        unsafe {
            let (payload, parameters) = (PAYLOAD.as_ptr().cast(), ucp_request_param_t::default());
            let request = api.ucp_am_send_nbx(endpoint, 0, header, header_len, payload, payload_len, &parameters);
            assert!(matches!(get_status(request), UCS_OK | UCS_INPROGRESS), "ucp_am_send_nbx failed");
            if !request.is_null() {
                api.ucp_request_free(request);
            }
        }
    }

    fn progress_until(&self, mut is_done: impl FnMut() -> bool) {
        let start = Instant::now();
        self.0.wait_until(|| {
            assert!(start.elapsed() < Duration::from_secs(120), "an expected message did not arrive within 120 s");
            is_done()
        });
    }

    /// Discards the unexpected messages, and returns their tags and sizes.
    fn drain_unexpected(&self) -> Vec<(i32, usize)> {
        // SAFETY: both handlers are attached as `Queues`, and each message is removed from them before it is discarded.
        unsafe {
            let mut channel = self.0.channel();
            let unexpected =
                HANDLERS.map(|handler| std::mem::take(&mut channel.handler::<Queues>(handler).unexpected)).concat();
            let tags_and_sizes = unexpected.iter().map(|message| (message.envelope().tag, message.size())).collect();
            unexpected.into_iter().for_each(|message| channel.discard(message));
            tags_and_sizes
        }
    }

    fn check_shuffled_messages_arrive_in_order(&self, sender: u32) {
        let mut tags: Vec<u32> = (0..300).collect();
        Rng::with_seed(1).shuffle(&mut tags);
        for tag in tags {
            self.send(build_header(sender, tag, tag), size_of::<Header>(), tag as usize);
        }
        assert_eq!(self.drain_unexpected(), (0..300).map(|tag| (tag, tag as usize)).collect::<Vec<_>>());
    }
}

#[test]
fn messages_are_reordered_across_sequence_number_wraparound() {
    let _job_lock = acquire_job_lock();
    Wire::open().check_shuffled_messages_arrive_in_order(1);
}

#[test]
fn posted_receives_match_messages_in_order() {
    const MESSAGE_COUNT: u32 = 300;
    let _job_lock = acquire_job_lock();
    let (wire, mut rng) = (Wire::over_tcp(), Rng::with_seed(3));
    let mut rows = vec![[0u8; MESSAGE_COUNT as usize]; MESSAGE_COUNT as usize];
    let post = |row: &mut [u8; _]| {
        let (receive, buffer) = (wire.0.get_request(), Buffer::contiguous(row.as_mut_ptr(), row.len()));
        // SAFETY: this test owns the request, the handler is attached, and `rows` outlives every progress call.
        unsafe { wire.0.channel().receive::<Queues>(receive, None, (HANDLERS[0], Envelope::default()), &buffer, None) };
        receive
    };
    let receives: Vec<_> = rows.iter_mut().map(post).collect();
    let mut tags: Vec<_> = (0..MESSAGE_COUNT).collect();
    tags.chunks_mut(3).for_each(|chunk| rng.shuffle(chunk));
    tags.into_iter().for_each(|tag| wire.send(build_header(1, tag, tag), size_of::<Header>(), tag as usize));
    wire.progress_until(|| receives.iter().all(|receive| receive.is_complete()));
    for (tag, (receive, row)) in receives.iter().zip(&rows).enumerate() {
        assert_eq!((receive.envelope().tag as usize, receive.message_len()), (tag, tag));
        assert!(row[..tag] == PAYLOAD[..tag] && row[tag..].iter().all(|&byte| byte == 0));
    }
}

#[test]
fn shuffled_fragments_fill_posted_and_unexpected_messages() {
    const EAGER_DATA: u32 = 3;
    const FIRST_FRAGMENT: u32 = 12;
    const FRAGMENT_BYTES: usize = 1000;
    const FRAGMENT_COUNT: u32 = 4;
    const MESSAGE_BYTES: usize = FRAGMENT_COUNT as usize * FRAGMENT_BYTES;
    let _job_lock = acquire_job_lock();
    let wire = Wire::over_tcp();
    let mut row = vec![0u8; MESSAGE_BYTES + 1];
    let (receive, buffer) = (wire.0.get_request(), Buffer::contiguous(row.as_mut_ptr(), row.len()));
    // SAFETY: this test owns the request, the handler is attached, and `row` outlives every progress call.
    unsafe { wire.0.channel().receive::<Queues>(receive, None, (HANDLERS[0], Envelope::default()), &buffer, None) };
    let mut indices: Vec<_> = (0..3 * FRAGMENT_COUNT).collect();
    Rng::with_seed(4).shuffle(&mut indices);
    for index in indices {
        let mut header = build_header(LOOPBACK_PEER.0 as u32, index, index / FRAGMENT_COUNT);
        header[8] = MESSAGE_BYTES as u32;
        header[9] = if index % FRAGMENT_COUNT == 0 { FIRST_FRAGMENT } else { EAGER_DATA };
        wire.send(header, size_of::<Header>(), FRAGMENT_BYTES);
    }
    let mut unexpected = Vec::new();
    wire.progress_until(|| {
        unexpected.extend(wire.drain_unexpected());
        receive.is_complete() && unexpected.len() == 2
    });
    assert_eq!(unexpected, [(1, MESSAGE_BYTES), (2, MESSAGE_BYTES)]);
    assert_eq!((receive.envelope().tag, receive.message_len()), (0, MESSAGE_BYTES));
    assert!(row[..MESSAGE_BYTES] == PAYLOAD[..MESSAGE_BYTES] && row[MESSAGE_BYTES] == 0);
}

#[test]
fn random_headers_are_dropped_queued_or_rejected_and_write_no_buffer() {
    let _job_lock = acquire_job_lock();
    let (wire, mut rng) = (Wire::open(), Rng::with_seed(2));
    let mut memory = vec![0u8; 2 * PAYLOAD.len()];
    let receives = [0, 1].map(|index| {
        let (receive, buffer) = (wire.0.get_request(), Buffer::contiguous(memory.as_mut_ptr(), 2 * PAYLOAD.len()));
        // SAFETY: this test owns the request, and `memory` outlives every progress call.
        unsafe {
            let mut channel = wire.0.channel();
            channel.receive::<Queues>(receive, None, (HANDLERS[index], Envelope::default()), &buffer, None);
            // Only a corrupt request id could reach the receive now.
            channel.handler::<Queues>(HANDLERS[index]).posted.clear();
        }
        receive
    });
    wire.0.channel().cancel(receives[1]);

    let (mut rejected_count, mut delivered_count) = (0, 0);
    for round in 0..5000 {
        let mut header: Header = std::array::from_fn(|_| if rng.u8(..8) == 0 { rng.u32(..) } else { rng.u32(..4) });
        let get_flag = |rng: &mut Rng| u8::from(rng.u8(..8) == 0);
        header[9] =
            u32::from_ne_bytes([rng.u8(..14) * rng.u8(..2), rng.u8(..5), get_flag(&mut rng), get_flag(&mut rng)]);
        if rng.bool() {
            (header[4], header[5], header[6]) = (round, 9, FIRST_SEQUENCE);
        }
        let header_len = if rng.u8(..8) == 0 { rng.usize(..80) } else { size_of::<Header>() };
        let payload_len = [0, 1, 33, 5000, PAYLOAD.len()][rng.usize(..5)];
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| wire.send(header, header_len, payload_len))) {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            assert!(text.is_some_and(|text| text.starts_with("a peer ")), "header {header:?} panicked with {text:?}");
            rejected_count += 1;
        }
        delivered_count += wire.drain_unexpected().len();
    }
    assert!(
        rejected_count > 100 && delivered_count > 100,
        "{rejected_count} rejected and {delivered_count} delivered, expected more than 100 of each"
    );
    assert!(!receives[0].is_complete() && memory.iter().all(|&byte| byte == 0));
    wire.check_shuffled_messages_arrive_in_order(u32::MAX);
}
