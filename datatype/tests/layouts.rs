//! MPI's constructors against the typemaps that the standard defines for them.

use fastrand::Rng;
use tandem_datatype::{Distribution, Layout, Order};

/// The offset of every byte, the lower bound and the extent.
fn get_typemap(layout: &Layout) -> (Vec<isize>, isize, isize) {
    let (plan, mut offsets) = (layout.compile().unwrap(), Vec::new());
    assert_eq!((plan.size(), plan.extent()), (layout.size(), layout.extent()));
    plan.for_each_strided(0, plan.size(), |group| {
        for block in 0..group.count as isize {
            offsets.extend((0..group.len as isize).map(|byte| group.offset + block * group.stride + byte));
        }
    });
    (offsets, layout.lower_bound(), layout.extent())
}

fn make_short() -> Layout {
    Layout::bytes(2).unwrap()
}

#[test]
fn strides_and_displacements() {
    let element = &make_short();
    for (layout, offsets, lower_bound, extent) in [
        (Layout::contiguous(2, element), &[0, 1, 2, 3][..], 0, 4),
        (Layout::contiguous(0, element), &[], 0, 0),
        (Layout::vector(2, 2, 3, element), &[0, 1, 2, 3, 6, 7, 8, 9], 0, 10),
        (Layout::vector(3, 1, -2, element), &[0, 1, -4, -3, -8, -7], -8, 10),
        (Layout::vector(3, 0, 5, element), &[], 0, 0),
        (Layout::hvector(2, 1, 5, element), &[0, 1, 5, 6], 0, 7),
        (Layout::indexed(&[1, 0, 2], &[4, 99, 1], element), &[8, 9, 2, 3, 4, 5], 2, 8),
        (Layout::hindexed(&[1, 1], &[3, -3], element), &[3, 4, -3, -2], -3, 8),
        (Layout::indexed_block(1, &[2, 0], element), &[4, 5, 0, 1], 0, 6),
        (Layout::hindexed_block(2, &[1], element), &[1, 2, 3, 4], 1, 4),
        (Layout::structure(&[1, 1], &[0, 4], &[make_short(), Layout::bytes(1).unwrap()]), &[0, 1, 4], 0, 5),
    ] {
        assert_eq!(get_typemap(&layout.unwrap()), (offsets.to_vec(), lower_bound, extent));
    }
}

#[test]
fn resized_bounds_propagate() {
    let padded = Layout::resized(-3, 9, &make_short()).unwrap();
    assert_eq!(get_typemap(&Layout::contiguous(2, &padded).unwrap()), (vec![0, 1, 9, 10], -3, 18));
    let with_implicit_bounds = Layout::structure(&[1, 1], &[0, 40], &[padded, make_short()]).unwrap();
    assert_eq!(get_typemap(&with_implicit_bounds), (vec![0, 1, 40, 41], -3, 9));
    let backwards = Layout::resized(0, -4, &make_short()).unwrap();
    assert_eq!(get_typemap(&Layout::contiguous(2, &backwards).unwrap()).0, [0, 1, -4, -3]);
    let empty = Layout::resized(0, 8, &Layout::bytes(0).unwrap()).unwrap();
    assert_eq!(get_typemap(&Layout::contiguous(3, &empty).unwrap()), (vec![], 0, 24));
}

/// The typemap of those 2-byte elements of an array whose index satisfies `owns` in every dimension.
fn compute_owned_typemap(
    sizes: &[usize],
    order: Order,
    owns: impl Fn(usize, usize) -> bool,
) -> (Vec<isize>, isize, isize) {
    let mut fastest_first: Vec<_> = (0..sizes.len()).collect();
    if order == Order::C {
        fastest_first.reverse();
    }
    let total = sizes.iter().product::<usize>() as isize;
    let owned = |&byte: &isize| {
        let mut rest = byte as usize / 2;
        fastest_first.iter().all(|&dimension| {
            let index = rest % sizes[dimension];
            rest /= sizes[dimension];
            owns(dimension, index)
        })
    };
    ((0..2 * total).filter(owned).collect(), 0, 2 * total)
}

fn random_array(rng: &mut Rng) -> (Vec<usize>, Order) {
    ((0..rng.usize(1..=4)).map(|_| rng.usize(1..10)).collect(), if rng.bool() { Order::C } else { Order::Fortran })
}

#[test]
fn subarrays() {
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let (sizes, order) = random_array(&mut rng);
        let subsizes: Vec<_> = sizes.iter().map(|&size| rng.usize(..=size)).collect();
        let starts: Vec<_> = sizes.iter().zip(&subsizes).map(|(size, part)| rng.usize(..=size - part)).collect();
        let layout = Layout::subarray(&sizes, &subsizes, &starts, order, &make_short()).unwrap();
        let inside =
            |dimension: usize, index| (starts[dimension]..starts[dimension] + subsizes[dimension]).contains(&index);
        assert_eq!(get_typemap(&layout), compute_owned_typemap(&sizes, order, inside), "seed {seed}");
    }
}

#[test]
fn distributed_arrays() {
    for seed in 0..400 {
        let mut rng = Rng::with_seed(seed);
        let (sizes, order) = random_array(&mut rng);
        let (mut distributions, mut processes, mut blocks, mut coordinates) = (vec![], vec![], vec![], vec![]);
        let mut rank = 0;
        for &size in &sizes {
            let (process_count, extra) = (rng.usize(1..4), rng.usize(1..12));
            let even = size.div_ceil(process_count);
            let (distribution, process_count, block) = [
                (Distribution::Whole, 1, size),
                (Distribution::Block(None), process_count, even),
                (Distribution::Block(Some(even + extra / 4)), process_count, even + extra / 4),
                (Distribution::Cyclic(None), process_count, 1),
                (Distribution::Cyclic(Some(extra)), process_count, extra),
            ][rng.usize(..5)];
            let coordinate = rng.usize(..process_count);
            rank = rank * process_count + coordinate;
            distributions.push(distribution);
            processes.push(process_count);
            blocks.push(block);
            coordinates.push(coordinate);
        }
        let layout = Layout::darray(rank, &sizes, &distributions, &processes, order, &make_short()).unwrap();
        let owns = |dimension: usize, index| index / blocks[dimension] % processes[dimension] == coordinates[dimension];
        assert_eq!(get_typemap(&layout), compute_owned_typemap(&sizes, order, owns), "seed {seed}");
    }
}

#[test]
fn bad_arguments_name_their_cause() {
    let darray = |rank, distribution, process_count| {
        Layout::darray(rank, &[10], &[distribution], &[process_count], Order::C, &make_short())
    };
    for (result, cause) in [
        (Layout::indexed(&[1], &[], &make_short()), "`displacements` has length 0; expected 1"),
        (Layout::subarray(&[], &[], &[], Order::C, &make_short()), "`sizes` is empty"),
        (
            Layout::subarray(&[4], &[3], &[2], Order::C, &make_short()),
            "start 2 and subsize 3; expected a sum of at most its size, 4",
        ),
        (darray(2, Distribution::Block(None), 2), "`rank` is 2; expected less than 2"),
        (darray(0, Distribution::Block(None), 0), "`rank` is 0; expected less than 0"),
        (darray(0, Distribution::Block(Some(4)), 2), "block size 4; expected at least 5"),
        (darray(0, Distribution::Cyclic(Some(0)), 2), "block size 0; expected at least 1"),
        (darray(0, Distribution::Whole, 2), "2 processes; expected 1"),
    ] {
        let message = result.err().expect(cause).to_string();
        assert!(message.contains(cause), "{message}");
    }
}
