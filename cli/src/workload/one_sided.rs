//! One-sided and packing cases. The first rank is the origin, and the last is its target.

use std::ptr::{self, null_mut};

use super::data::{Buffer, CheckedBuffer};
use super::messages::Message;
use super::mpi::{self, Handle, WORLD, to_c_int};
use super::{Measurement, Rank};

/// Returns the seconds of one get, or of a put and a get, each with its flush. The target waits in a collective.
pub fn measure_access(rank: &Rank, message: &Message, is_allocated: bool, includes_put: bool) -> Measurement {
    let (span, target_index) = (message.layout.span(message.count), rank.rank_count - 1);
    let (count, datatype, target) = (to_c_int(message.count), message.layout.datatype(), to_c_int(target_index));
    let (mut pattern, mut window, info) =
        (Buffer::with_pattern(rank.index, span), Handle::default(), mpi::get_predefined("info_null"));
    let expected = match rank.index {
        0 => message.compute_expected(if includes_put { 0 } else { target_index }, message),
        _ => Buffer::poisoned(0),
    };
    // SAFETY: the window and each buffer span the message, and outlive the operations.
    unsafe {
        if is_allocated {
            let mut memory = null_mut();
            mpi::win_allocate(span as isize, 1, info, *WORLD, &mut memory, &mut window);
            ptr::copy_nonoverlapping(pattern.as_ptr(), memory, span);
        } else {
            mpi::win_create(pattern.as_mut_ptr(), span as isize, 1, info, *WORLD, &mut window);
        }
        mpi::synchronize();
        mpi::win_lock_all(0, window);
        let measurement = rank.measure_and_verify(&mut CheckedBuffer::new(expected), |destination| {
            if rank.index == 0 && includes_put {
                mpi::put(pattern.as_ptr(), count, datatype, target, 0, count, datatype, window);
                mpi::win_flush(target, window);
            }
            if rank.index == 0 {
                mpi::get(destination, count, datatype, target, 0, count, datatype, window);
                mpi::win_flush(target, window);
            }
        });
        mpi::win_unlock_all(window);
        mpi::win_free(&mut window);
        measurement
    }
}

/// Returns the seconds of an `MPI_Pack` and an `MPI_Unpack`, which every rank makes.
pub fn measure_packing(rank: &Rank, message: &Message) -> Measurement {
    let Message { layout, count } = message;
    let (source, mut packed) =
        (Buffer::with_pattern(rank.index, layout.span(*count)), Buffer::poisoned(layout.size() * count));
    let (count, packed_len) = (to_c_int(*count), to_c_int(packed.len()));
    // SAFETY: both typed buffers span the message, and the packed one has its size.
    rank.measure_and_verify(
        &mut CheckedBuffer::new(message.compute_expected(rank.index, message)),
        |destination| unsafe {
            mpi::pack(source.as_ptr(), count, layout.datatype(), packed.as_mut_ptr(), packed_len, &mut 0, *WORLD);
            mpi::unpack(packed.as_ptr(), packed_len, &mut 0, destination, count, layout.datatype(), *WORLD);
        },
    )
}
