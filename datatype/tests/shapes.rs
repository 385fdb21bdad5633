//! Descriptions that an MPI library has transformed are normalized to the shapes that have fast kernels.

use tandem_datatype::{Builder, Isa, Layout};

/// The shape of groups, each an offset, a length, a count and a stride.
fn compile_shape(groups: impl IntoIterator<Item = (isize, usize, usize, isize)>) -> String {
    let mut builder = Builder::new();
    groups.into_iter().for_each(|(offset, len, count, stride)| builder.add_blocks(offset, len, count, stride));
    builder.finish_for(1 << 30, Isa::Portable).unwrap().shape().replace(" (portable moves)", "")
}

#[test]
fn merged_blocks_become_a_uniform_list() {
    assert_eq!(compile_shape([(0, 4, 2, 12), (20, 12, 1, 0), (40, 8, 2, 16), (100, 4, 1, 0)]), "10 listed of 4 B");
}

#[test]
fn listed_strides_become_nested_repeats() {
    let points = (0..5).flat_map(|z| (0..9).flat_map(move |y| (0..10).map(move |x| z * 10_000 + y * 500 + x * 24)));
    assert_eq!(
        compile_shape(points.map(|offset| (offset, 8, 1, 0))),
        "5 every 10000 of 9 every 500 of 10 every 24 of 8 B"
    );
    assert_eq!(compile_shape((0..9).map(|row| (row * 5000, 8, 100, 24))), "9 every 5000 of 100 every 24 of 8 B");
}

#[test]
fn listed_structs_become_a_repeat() {
    let records =
        |last| (0..100).flat_map(move |i| [(i * 64, 24, 1, 0), (i * 64 + 32, 1, 1, 0), (i * 64 + last, 4, 1, 0)]);
    assert_eq!(compile_shape(records(40)), "100 every 64 of 29 B in 3 blocks");
    // The last field is adjacent to the next struct, which gives a head, a repeat and a tail.
    assert_eq!(compile_shape(records(60)), "2900 B in 3 parts");
}

#[test]
fn split_size_of_a_transpose_is_whole_tiles() {
    let column = Layout::vector(100, 1, 100, &Layout::bytes(16).unwrap()).unwrap();
    let column = Layout::resized(0, 16, &column).unwrap();
    for layout in [Layout::contiguous(100, &column).unwrap(), column] {
        assert_eq!(layout.compile().unwrap().split_size(), 8 * 1600);
    }
}
