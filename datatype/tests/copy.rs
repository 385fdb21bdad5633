//! Contiguous copies write the right bytes at every alignment, and bulk copies do not call the C library.

use fastrand::Rng;
use tandem_datatype::{Isa, Layout, copy_bytes, copy_part, copy_shared};

const PAGE_BYTES: usize = 4096;
/// The number of bytes on each side of the target that must stay unchanged.
const MARGIN: usize = 128;
const SENTINEL: u8 = 0xa5;

type CopyFunction = Box<dyn Fn(*const u8, *mut u8, usize)>;

/// Every entry point that copies contiguous bytes, with its name. Each requires `len` valid bytes at both pointers.
fn list_copy_functions() -> Vec<(String, CopyFunction)> {
    // SAFETY: the tests pass `len` bytes of two separate vectors.
    let mut functions: Vec<(String, CopyFunction)> = unsafe {
        vec![
            ("copy_bytes".into(), Box::new(|source, target, len| copy_bytes(source, target, len))),
            ("copy_part".into(), Box::new(|source, target, len| copy_part(source, target, len, usize::MAX))),
            ("copy_shared".into(), Box::new(|source, target, len| copy_shared(source, target, len))),
        ]
    };
    for &isa in Isa::available() {
        let plan = Layout::bytes(1).unwrap().compile_for(isa).unwrap();
        // SAFETY: the tests pass `len` bytes of two separate vectors.
        let pack = move |source, target, len| unsafe { plan.pack(source, 0, target, len) };
        functions.push((format!("Plan::pack on {isa}"), Box::new(pack)));
    }
    functions
}

/// The index of the byte of `buffer` that has this page offset and at least `MARGIN` bytes before it.
fn find_page_offset(buffer: &[u8], page_offset: usize) -> usize {
    MARGIN + page_offset.wrapping_sub(buffer.as_ptr().addr() + MARGIN) % PAGE_BYTES
}

/// Checks every copy function for each length and each pair of source and target page offsets.
fn check_copies(lengths: &[usize], page_offsets: impl Iterator<Item = (usize, usize)> + Clone) {
    let capacity = lengths.iter().max().unwrap() + PAGE_BYTES + 2 * MARGIN;
    let (mut source, mut target) = (vec![0; capacity], vec![0; capacity]);
    Rng::with_seed(0).fill(&mut source);
    for (name, copy) in list_copy_functions() {
        for (source_offset, target_offset) in page_offsets.clone() {
            let source = &source[find_page_offset(&source, source_offset)..];
            let target_start = find_page_offset(&target, target_offset) - MARGIN;
            for &len in lengths {
                let target = &mut target[target_start..][..len + 2 * MARGIN];
                target.fill(SENTINEL);
                copy(source.as_ptr(), target[MARGIN..].as_mut_ptr(), len);
                let context = format_args!("{name}: {len} bytes from page offset {source_offset} to {target_offset}");
                assert!(target[MARGIN..][..len] == source[..len], "wrong bytes in {context}");
                assert!(target[..MARGIN] == [SENTINEL; MARGIN], "write before the target in {context}");
                assert!(target[MARGIN + len..] == [SENTINEL; MARGIN], "write after the target in {context}");
            }
        }
    }
}

#[test]
fn every_pair_of_cache_line_offsets_is_copied_exactly() {
    let page_offsets = (0..64).flat_map(|source| (0..64).map(move |target| (source, target)));
    check_copies(&[1, 63, 200, 1024, 2301], page_offsets);
}

#[test]
fn every_distance_modulo_the_page_size_is_copied_exactly() {
    check_copies(&[8300], (0..PAGE_BYTES).map(|distance| (16, 16 + distance)));
}

#[test]
fn every_length_is_copied_exactly() {
    check_copies(&Vec::from_iter(0..2600), [(0, 0), (0, 16), (16, 0), (1, 3), (72, 1000)].into_iter());
}

#[test]
fn copies_with_non_temporal_stores_are_exact() {
    check_copies(&[(16 << 20) + 77], [(1, 19)].into_iter());
}

/// Replaces `memcpy` and `memmove` in this test binary, to record the length of each call.
#[cfg(target_arch = "x86_64")]
mod interposed {
    use super::*;
    use std::{cell::Cell, ffi::c_void, hint::black_box};

    /// glibc uses `rep movsb` from about this size.
    const REP_MOVSB_BYTES: usize = 2048;

    thread_local!(static MAX_LIBC_COPY_LEN: Cell<usize> = const { Cell::new(0) });

    unsafe extern "C" {
        /// The C library's `memmove`, under a name that is not replaced here.
        fn __memmove_chk(target: *mut c_void, source: *const c_void, len: usize, capacity: usize) -> *mut c_void;
    }

    #[unsafe(no_mangle)]
    unsafe extern "C" fn memmove(target: *mut c_void, source: *const c_void, len: usize) -> *mut c_void {
        // `Cell::set` may call `memcpy` in an unoptimized build, and a plain assignment does not.
        let max_len = MAX_LIBC_COPY_LEN.with(Cell::as_ptr);
        // SAFETY: `max_len` belongs to this thread, and the caller of `memmove` guarantees `len` bytes at both pointers.
        unsafe {
            if len > *max_len {
                *max_len = len;
            }
            black_box(__memmove_chk as unsafe extern "C" fn(_, _, _, _) -> _)(target, source, len, len)
        }
    }

    #[unsafe(no_mangle)]
    unsafe extern "C" fn memcpy(target: *mut c_void, source: *const c_void, len: usize) -> *mut c_void {
        // SAFETY: `memcpy` has stricter preconditions than `memmove`.
        unsafe { black_box(memmove as unsafe extern "C" fn(_, _, _) -> _)(target, source, len) }
    }

    fn get_max_libc_copy_len(operation: impl FnOnce()) -> usize {
        MAX_LIBC_COPY_LEN.set(0);
        operation();
        MAX_LIBC_COPY_LEN.get()
    }

    #[test]
    fn bulk_copies_do_not_call_memcpy() {
        let (source, mut target) = (vec![1; 1 << 20], vec![0; 1 << 20]);
        let control_len = get_max_libc_copy_len(|| black_box(&mut target).copy_from_slice(black_box(&source)));
        assert_eq!(control_len, source.len(), "memcpy is not interposed");

        let source = source[find_page_offset(&source, 0)..].as_ptr();
        for (target_offset, len) in [(0, REP_MOVSB_BYTES), (16, REP_MOVSB_BYTES), (0, 1 << 16), (16, 1 << 16)] {
            let target_start = find_page_offset(&target, target_offset);
            let target = target[target_start..].as_mut_ptr();
            for (name, copy) in list_copy_functions() {
                let libc_len = get_max_libc_copy_len(|| copy(source, target, len));
                assert!(libc_len < REP_MOVSB_BYTES, "{name} passed {libc_len} of {len} bytes to memcpy");
            }
            for &isa in Isa::available() {
                let [rows, other_rows] = [2, 3].map(|stride| {
                    Layout::vector(3, 1, stride, &Layout::bytes(len).unwrap()).unwrap().compile_for(isa).unwrap()
                });
                // SAFETY: both layouts span at most 448 KiB, and the two vectors are longer.
                let libc_len = get_max_libc_copy_len(|| unsafe {
                    rows.pack(source, 0, target, rows.size());
                    rows.unpack(target, 0, source, rows.size());
                    rows.pack_shared(source, 0, target, rows.size());
                    rows.unpack_shared(target, 0, source, rows.size());
                    tandem_datatype::copy(&rows, source, 0, &other_rows, target, 0, rows.size());
                });
                assert!(libc_len < REP_MOVSB_BYTES, "{rows:?} passed {libc_len} bytes to memcpy");
            }
        }
    }
}
