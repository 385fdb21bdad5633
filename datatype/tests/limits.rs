//! Large descriptions compile in linear memory, and invalid ones are rejected or handled without overflow.

use fastrand::Rng;
use std::{alloc, alloc::GlobalAlloc, cell::Cell};
use tandem_datatype::{Builder, Distribution, Layout, LayoutError, MAX_DEPTH, MAX_LAYOUT_ENTRIES, Order, Plan};

struct CountingAllocator;

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
    static FREED: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: every call is forwarded unchanged to the system allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: alloc::Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: the system allocator has the same preconditions as this method.
        unsafe { alloc::System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: alloc::Layout) {
        FREED.set(FREED.get() + layout.size());
        // SAFETY: the system allocator has the same preconditions as this method.
        unsafe { alloc::System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Runs `work`, which must allocate at most `bytes` in all.
fn assert_max_allocation<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    let before = ALLOCATED.get();
    let result = work();
    let allocated = ALLOCATED.get() - before;
    assert!(allocated <= bytes, "allocated {allocated} bytes");
    result
}

fn build_plan(describe: impl FnOnce(&mut Builder)) -> Result<Plan, LayoutError> {
    let mut builder = Builder::new();
    describe(&mut builder);
    builder.finish(0)
}

fn get_memory_offset(plan: &Plan, packed: usize) -> isize {
    let mut offsets = Vec::new();
    plan.for_each_strided(packed, 1, |group| offsets.push(group.offset));
    assert_eq!(offsets.len(), 1);
    offsets[0]
}

#[test]
fn plan_size_is_independent_of_count() {
    let plan = assert_max_allocation(4096, || Layout::vector(1 << 31, 1, 3, &Layout::bytes(8)?)?.compile()).unwrap();
    assert_eq!((plan.size(), get_memory_offset(&plan, (8 << 31) - 1)), (8 << 31, (24 << 31) - 17));
}

#[test]
fn a_million_blocks_take_linear_memory() {
    const BLOCKS: usize = 1_000_000;
    for max_len in [4, 40] {
        let mut rng = Rng::with_seed(0);
        let describe = |builder: &mut Builder| {
            builder.reserve(BLOCKS + 1);
            (0..BLOCKS as isize)
                .for_each(|i| builder.add_blocks(i * 64 + rng.isize(0..20), rng.usize(4..=max_len), 1, 0));
            builder.add_blocks(-100, 4, 1, 0);
        };
        let plan = assert_max_allocation(64 * BLOCKS, || build_plan(describe)).unwrap();
        assert_eq!(get_memory_offset(&plan, plan.size() - 1), -97);
    }
}

#[test]
fn struct_of_subarrays_keeps_a_few_words_per_member() {
    const MEMBER_COUNT: usize = 5000;
    const PATCH_BYTES: isize = 18 * 18 * 18 * 4;
    for face_len in [6, 16, 17] {
        let mut rng = Rng::with_seed(0);
        let faces = [1, 3].map(|depth| {
            let subsizes = [face_len, face_len, depth];
            Layout::subarray(&[18; 3], &subsizes, &[1; 3], Order::C, &Layout::bytes(4).unwrap()).unwrap()
        });
        let members: Vec<_> = (0..MEMBER_COUNT).map(|_| faces[rng.usize(..2)].clone()).collect();
        let offsets: Vec<_> = (0..MEMBER_COUNT).map(|_| rng.isize(0..2000) * PATCH_BYTES).collect();
        let layout = Layout::structure(&[1; MEMBER_COUNT], &offsets, &members).unwrap();

        let (allocated_before, freed_before) = (ALLOCATED.get(), FREED.get());
        let plan = layout.compile().unwrap();
        let plan_bytes = (ALLOCATED.get() - allocated_before) - (FREED.get() - freed_before);
        assert!(plan_bytes <= 64 * MEMBER_COUNT, "faces of {face_len} x {face_len}: the plan has {plan_bytes} bytes");

        let mut packed_start = 0;
        for (member, offset) in members.iter().zip(offsets) {
            let member_plan = member.compile().unwrap();
            for byte in [0, rng.usize(..member.size()), member.size() - 1] {
                assert_eq!(
                    get_memory_offset(&plan, packed_start + byte),
                    offset + get_memory_offset(&member_plan, byte)
                );
            }
            packed_start += member.size();
        }
    }
}

#[test]
fn overflow_is_rejected() {
    let half = isize::MAX / 2;
    for (offset, len, count, stride) in [
        (isize::MAX, 1, 1, 0),
        (isize::MIN, 1, 1, 0),
        (0, usize::MAX, 1, 0),
        (0, 1 << 32, 1 << 32, 0),
        (0, 1, 4, -half),
    ] {
        assert_eq!(
            build_plan(|builder| builder.add_blocks(offset, len, count, stride)).err(),
            Some(LayoutError::Overflow)
        );
    }
    let byte = Layout::bytes(1).unwrap();
    assert_eq!(Layout::resized(isize::MAX, 1, &byte).err(), Some(LayoutError::Overflow));
    assert_eq!(Layout::hindexed_block(1, &[isize::MIN, half], &byte).err(), Some(LayoutError::Overflow));
    assert_eq!(Layout::subarray(&[1 << 32; 2], &[1; 2], &[0; 2], Order::C, &byte).err(), Some(LayoutError::Overflow));
}

#[test]
fn unbalanced_repeats_are_rejected() {
    assert_eq!(build_plan(|builder| builder.begin_repeat(2, 8)).err(), Some(LayoutError::UnbalancedRepeat));
    assert_eq!(build_plan(Builder::end_repeat).err(), Some(LayoutError::UnbalancedRepeat));
}

#[test]
fn nesting_beyond_max_depth_is_rejected() {
    let nested = |depth| {
        build_plan(|builder| {
            (0..depth).for_each(|_| builder.begin_repeat(1, 0));
            builder.add_blocks(0, 1, 1, 0);
            (0..depth).for_each(|_| builder.end_repeat());
        })
    };
    assert_eq!(nested(MAX_DEPTH).unwrap().size(), 1);
    assert_eq!(nested(MAX_DEPTH + 1).err(), Some(LayoutError::TooDeep));
    assert_eq!(assert_max_allocation(1 << 16, || nested(1_000_000)).err(), Some(LayoutError::TooDeep));

    let wrapped = |depth| (0..depth).try_fold(Layout::bytes(1)?, |inner, _| Layout::contiguous(1, &inner))?.compile();
    assert_eq!(wrapped(MAX_DEPTH).unwrap().size(), 1);
    assert_eq!(wrapped(MAX_DEPTH + 1).err(), Some(LayoutError::TooDeep));
}

#[test]
fn exponential_expansion_is_rejected() {
    let doubled = |half: Layout, _| Layout::hindexed_block(1, &[0, half.extent() + 1], &half);
    let result = assert_max_allocation(1 << 16, || (0..50).try_fold(Layout::bytes(1)?, doubled));
    assert_eq!(result.err(), Some(LayoutError::TooManyBlocks(MAX_LAYOUT_ENTRIES)));
}

/// A small number, or one near a power of two.
fn random_extreme(rng: &mut Rng) -> isize {
    let near = if rng.u8(..4) == 0 { 1isize << rng.u32(..64) } else { 2 };
    near.wrapping_add(rng.isize(-2..=20))
}

fn random_signed_extreme(rng: &mut Rng) -> isize {
    random_extreme(rng).wrapping_mul(if rng.u8(..4) == 0 { -1 } else { 1 })
}

/// Checks that random packed bytes lie within the true bounds. Arithmetic overflow panics in a test build.
fn check_random_offsets(plan: &Plan, rng: &mut Rng) {
    for _ in 0..4.min(plan.size()) {
        assert!(plan.true_bounds().contains(&get_memory_offset(plan, rng.usize(..plan.size()))), "{plan:?}");
    }
}

#[test]
fn extreme_descriptions() {
    let mut compiled = 0;
    for seed in 0..20_000 {
        let (rng, mut builder, mut depth) = (&mut Rng::with_seed(seed), Builder::new(), 0);
        let result = assert_max_allocation(1 << 20, || {
            for _ in 0..rng.usize(..12) {
                match rng.u8(..4) {
                    0 => {
                        depth += 1;
                        builder.begin_repeat(random_extreme(rng) as usize, random_signed_extreme(rng));
                    }
                    1 if depth > 0 => {
                        depth -= 1;
                        builder.end_repeat();
                    }
                    _ => builder.add_blocks(
                        random_signed_extreme(rng),
                        random_extreme(rng) as usize,
                        random_extreme(rng) as usize,
                        random_signed_extreme(rng),
                    ),
                }
            }
            (0..depth).for_each(|_| builder.end_repeat());
            builder.finish(random_signed_extreme(rng))
        });
        match result {
            Ok(plan) => {
                check_random_offsets(&plan, rng);
                compiled += 1;
            }
            Err(error) => assert_eq!(error, LayoutError::Overflow, "seed {seed}"),
        }
    }
    assert!((5000..19_000).contains(&compiled), "{compiled} compiled");
}

#[test]
fn extreme_constructors() {
    for seed in 0..5000 {
        let rng = &mut Rng::with_seed(seed);
        let mut layouts = vec![Layout::bytes(rng.usize(..9)).unwrap()];
        for _ in 0..8 {
            let elements = [(); 2].map(|()| layouts[rng.usize(..layouts.len())].clone());
            let [a, b, c] = [(); 3].map(|()| [(); 2].map(|()| random_extreme(rng) as usize));
            let displacements = [(); 2].map(|()| random_signed_extreme(rng));
            let distributions = [Distribution::Block(None), Distribution::Cyclic(Some(c[1]))];
            let Ok(layout) = (match rng.u8(..6) {
                0 => Layout::vector(a[0], a[1], displacements[0], &elements[0]),
                1 => Layout::indexed(&a, &displacements, &elements[0]),
                2 => Layout::structure(&a, &displacements, &elements),
                3 => Layout::subarray(&a, &b, &c, Order::C, &elements[0]),
                4 => Layout::darray(c[0], &a, &distributions, &b, Order::Fortran, &elements[0]),
                _ => Layout::resized(displacements[0], displacements[1], &elements[0]),
            }) else {
                continue;
            };
            if let Ok(plan) = assert_max_allocation(1 << 20, || layout.compile()) {
                assert_eq!(plan.size(), layout.size(), "seed {seed}");
                check_random_offsets(&plan, rng);
            }
            layouts.push(layout);
        }
    }
}
