//! The oracle: a plan must move exactly the bytes of a flat list of offsets.

use fastrand::Rng;
use std::ptr::{null, null_mut};
use tandem_datatype::{Plan, copy};

/// Checks `property` for each seed from 0, and prints a seed that fails. `TANDEM_TEST_SCALE` multiplies `seeds`.
pub fn for_each_seed(seeds: u64, property: impl Fn(&mut Rng)) {
    struct Seed(u64);
    impl Drop for Seed {
        fn drop(&mut self) {
            if std::thread::panicking() {
                eprintln!("failed on seed {}", self.0);
            }
        }
    }
    let scale = std::env::var("TANDEM_TEST_SCALE")
        .map_or(1, |scale| scale.trim().parse().expect("TANDEM_TEST_SCALE must be a non-negative integer"));
    for seed in (0..seeds * scale).map(Seed) {
        property(&mut Rng::with_seed(seed.0));
    }
}

/// Random bytes between two guard pages, adjacent to one of them.
pub struct GuardedBuffer {
    mapping: *mut u8,
    mapped: usize,
    start: *mut u8,
    len: usize,
}

impl GuardedBuffer {
    pub fn new(len: usize, rng: &mut Rng) -> Self {
        // SAFETY: a new mapping, of which all but the first and last page become accessible.
        unsafe {
            let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
            let inner = len.next_multiple_of(page);
            let (mapped, flags) = (inner + 2 * page, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
            let mapping = libc::mmap(null_mut(), mapped, libc::PROT_NONE, flags, -1, 0);
            assert_ne!(mapping, libc::MAP_FAILED);
            assert_eq!(libc::mprotect(mapping.byte_add(page), inner, libc::PROT_READ | libc::PROT_WRITE), 0);
            let start = mapping.cast::<u8>().add(page + if rng.bool() { inner - len } else { 0 });
            rng.fill(std::slice::from_raw_parts_mut(start, len));
            Self { mapping: mapping.cast(), mapped, start, len }
        }
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: accessible and initialized in `new`.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl Drop for GuardedBuffer {
    fn drop(&mut self) {
        // SAFETY: mapped in `new`.
        unsafe { libc::munmap(self.mapping.cast(), self.mapped) };
    }
}

/// The offset of every packed byte of `count` copies of `offsets` that lie `stride` apart.
pub fn repeat_offsets(offsets: &[isize], count: usize, stride: isize) -> Vec<isize> {
    (0..count as isize).flat_map(|index| offsets.iter().map(move |offset| offset + index * stride)).collect()
}

/// A buffer that spans exactly the given offsets, so that its first or last byte is next to a guard page.
struct Memory<'a> {
    buffer: GuardedBuffer,
    low: isize,
    offsets: &'a [isize],
}

impl<'a> Memory<'a> {
    fn new(offsets: &'a [isize], rng: &mut Rng) -> Self {
        let (low, high) = (*offsets.iter().min().unwrap(), *offsets.iter().max().unwrap());
        Self { buffer: GuardedBuffer::new((high + 1 - low) as usize, rng), low, offsets }
    }

    fn base(&self) -> *mut u8 {
        self.buffer.start.wrapping_offset(-self.low)
    }

    fn packed(&self) -> Vec<u8> {
        let bytes = self.buffer.bytes();
        self.offsets.iter().map(|offset| bytes[(offset - self.low) as usize]).collect()
    }

    /// Whether `write` stores `packed` at the offsets and changes no other byte. Overlapping offsets are not checked.
    fn verify_write(&self, packed: &[u8], write: impl FnOnce(*mut u8)) -> bool {
        let mut expected = self.buffer.bytes().to_vec();
        let mut written = vec![false; expected.len()];
        for (offset, &byte) in self.offsets.iter().zip(packed) {
            let index = (offset - self.low) as usize;
            if std::mem::replace(&mut written[index], true) {
                return true;
            }
            expected[index] = byte;
        }
        write(self.base());
        self.buffer.bytes() == expected
    }
}

/// Checks every query and copy operation of `plan` on `count` elements. `element` lists the byte offsets of the first.
pub fn check_plan(plan: &Plan, element: &[isize], count: usize, rng: &mut Rng) {
    let all = repeat_offsets(element, count, plan.extent());
    let bounds = element.iter().min().zip(element.iter().max()).map_or(0..0, |(&low, &high)| low..high + 1);
    assert_eq!((plan.size(), plan.true_bounds()), (element.len(), bounds), "{plan:?}");
    let is_contiguous = all.windows(2).all(|pair| pair[1] == pair[0] + 1);
    assert_eq!(plan.contiguous_offset(count), is_contiguous.then(|| all.first().copied().unwrap_or(0)), "{plan:?}");
    assert!((1..=32768).contains(&plan.split_size()), "{plan:?}");
    // SAFETY: the length is zero, so no pointer is dereferenced.
    unsafe { plan.pack(null(), 0, null_mut(), 0) };
    if all.is_empty() {
        return;
    }
    // Later rounds use the kernels that a plan enables only after several passes.
    for round in 0..6 {
        let start = if round % 3 == 0 { 0 } else { rng.usize(..all.len()) };
        let max_len = if round % 3 == 2 { 100 } else { usize::MAX };
        let len = if round % 3 == 0 { all.len() } else { rng.usize(1..=max_len.min(all.len() - start)) };
        check_range(plan, start, &all[start..start + len], rng);
    }
}

fn check_range(plan: &Plan, start: usize, offsets: &[isize], rng: &mut Rng) {
    let len = offsets.len();
    let context = format!("{len} bytes from {start} of {plan:?}");
    let mut listed = Vec::new();
    plan.for_each_strided(start, len, |group| {
        let block: Vec<_> = (group.offset..group.offset + group.len as isize).collect();
        listed.extend(repeat_offsets(&block, group.count, group.stride));
    });
    assert!(listed == offsets, "listing {context}");
    let mut row_offsets = Vec::new();
    plan.for_each_row_group(start, len, |rows| {
        for row in rows.split_rows() {
            row_offsets.extend((row.packed..row.packed + row.blocks.len).zip(row.blocks.offset..));
        }
    });
    row_offsets.sort_unstable();
    assert!(row_offsets.into_iter().eq(offsets.iter().copied().enumerate()), "the rows of {context}");

    let (source, target, packed) = (Memory::new(offsets, rng), Memory::new(offsets, rng), GuardedBuffer::new(len, rng));
    let pack = if rng.bool() { Plan::pack } else { Plan::pack_shared };
    let unpack = if rng.bool() { Plan::unpack } else { Plan::unpack_shared };
    // SAFETY: `source` spans the range, and `packed` has `len` bytes.
    unsafe { pack(plan, source.base(), start, packed.start, len) };
    assert!(packed.bytes() == source.packed(), "packing {context}");
    // SAFETY: `target` spans the range, and `packed` has `len` bytes.
    let unpack = |base| unsafe { unpack(plan, base, start, packed.start, len) };
    assert!(target.verify_write(packed.bytes(), unpack), "unpacking {context}");
    check_copy((plan, start, offsets), (plan, start, offsets), rng);
}

/// A plan, a packed offset, and the memory offsets of the bytes from there on.
pub type CopyOperand<'a> = (&'a Plan, usize, &'a [isize]);

pub fn check_copy((from, from_start, read): CopyOperand, (to, to_start, written): CopyOperand, rng: &mut Rng) {
    let (source, target, len) = (Memory::new(read, rng), Memory::new(written, rng), read.len());
    // SAFETY: `source` and `target` are separate buffers that span their ranges.
    let write = |base| unsafe { copy(from, source.base(), from_start, to, base, to_start, len) };
    assert!(
        target.verify_write(&source.packed(), write),
        "{len} bytes from {from_start} of {from:?} to {to_start} of {to:?}"
    );
}
