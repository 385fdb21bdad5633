//! Copies directly between this process and a peer, with `process_vm_readv` and `process_vm_writev`.

use std::io;
use std::sync::LazyLock;
use std::time::Instant;

use crate::KernelCosts;

const SAMPLE_BYTES: usize = 128 << 10;

static KERNEL_COSTS: LazyLock<KernelCosts> = LazyLock::new(|| {
    let (mut bytes, process) = (vec![1u8; 2 * SAMPLE_BYTES], RemoteMemory(std::process::id() as libc::pid_t));
    let (source, target) = bytes.split_at_mut(SAMPLE_BYTES);
    let [per_call, per_sample] = [1, SAMPLE_BYTES].map(|len| {
        // The first few take up to twice as long.
        let times = [(); 12].map(|()| {
            let (start, address) = (Instant::now(), source.as_ptr().expose_provenance() as u64);
            // SAFETY: both halves have at least `len` bytes.
            unsafe { process.copy(Direction::Read, address, target.as_mut_ptr(), len) };
            start.elapsed()
        });
        times.into_iter().min().unwrap_or_default().as_nanos() as f32
    });
    KernelCosts { per_call, per_byte: (per_sample - per_call).max(1.0) / SAMPLE_BYTES as f32 }
});

/// A process whose id has been verified.
#[derive(Clone, Copy)]
pub struct RemoteMemory(libc::pid_t);

#[derive(Clone, Copy)]
pub enum Direction {
    Read,
    Write,
}

impl RemoteMemory {
    /// Succeeds if process `process_id` has `cookie` at `address`. In another PID namespace, the id may name any process.
    pub(crate) fn verify(process_id: u32, address: u64, cookie: u128) -> io::Result<Self> {
        let (memory, mut actual) = (Self(process_id as libc::pid_t), 0u128);
        // SAFETY: `actual` has that size, and any bytes are a valid value.
        match unsafe { memory.copy(Direction::Read, address, (&raw mut actual).cast(), size_of_val(&actual)) } {
            0 => Err(io::Error::last_os_error()),
            _ if actual == cookie => Ok(memory),
            _ => Err(io::Error::other(format!("process {process_id} is not the peer"))),
        }
    }

    /// The first call measures them.
    pub fn get_kernel_costs() -> KernelCosts {
        *KERNEL_COSTS
    }

    /// Copies up to `len` bytes between `local` and the peer's `address`, and returns their number. The copy ends early
    /// at a page that the kernel cannot pin.
    ///
    /// # Safety
    /// The `len` bytes of the copy's target may be written, and those at `local` are valid.
    pub unsafe fn copy(self, direction: Direction, address: u64, local: *mut u8, len: usize) -> usize {
        let [local, remote] = [local, std::ptr::without_provenance_mut(address as usize)]
            .map(|start| libc::iovec { iov_base: start.cast(), iov_len: len });
        let copy = [libc::process_vm_readv, libc::process_vm_writev][direction as usize];
        // SAFETY: the kernel accesses only these two ranges.
        unsafe { copy(self.0, &local, 1, &remote, 1, 0) }.max(0) as usize
    }
}
