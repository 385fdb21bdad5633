//! Random descriptions, on every instruction set that the CPU supports, against flat lists of offsets.

mod support;

use fastrand::Rng;
use support::{check_copy, check_plan, for_each_seed, repeat_offsets};
use tandem_datatype::{Builder, Isa, Plan, Strided};

#[derive(Clone)]
enum Entry {
    Blocks { offset: isize, len: usize, count: usize, stride: isize },
    Repeat { count: usize, stride: isize, child: Vec<Entry> },
}
use Entry::{Blocks, Repeat};

fn list_offsets(entries: &[Entry]) -> Vec<isize> {
    let entry_offsets = entries.iter().map(|entry| match *entry {
        Blocks { offset, len, count, stride } => repeat_offsets(&repeat_offsets(&[offset], len, 1), count, stride),
        Repeat { count, stride, ref child } => repeat_offsets(&list_offsets(child), count, stride),
    });
    entry_offsets.flatten().collect()
}

/// Adds a description to a builder, with `shift` added to every offset.
fn add_entries(entries: &[Entry], shift: isize, builder: &mut Builder) {
    for entry in entries {
        match *entry {
            Blocks { offset, len, count, stride } => builder.add_blocks(offset + shift, len, count, stride),
            Repeat { count, stride, ref child } => {
                builder.begin_repeat(count, stride);
                add_entries(child, shift, builder);
                builder.end_repeat();
            }
        }
    }
}

fn compile(entries: &[Entry], extent: isize, isa: Isa) -> Plan {
    let mut builder = Builder::new();
    add_entries(entries, 0, &mut builder);
    builder.finish_for(extent, isa).unwrap()
}

fn check_on_every_isa(entries: &[Entry], extent: isize, count: usize, rng: &mut Rng) {
    let element = list_offsets(entries);
    for &isa in Isa::available() {
        check_plan(&compile(entries, extent, isa), &element, count, rng);
    }
    let mut encoded = Vec::new();
    compile(entries, extent, Isa::best()).encode(&mut encoded);
    check_plan(&Plan::decode(&encoded).unwrap(), &element, count, rng);
}

fn make_block(offset: isize, len: usize) -> Entry {
    Blocks { offset, len, count: 1, stride: 0 }
}

/// A random number up to `max_value`, with a roughly uniform logarithm.
fn random_log_uniform(rng: &mut Rng, max_value: usize) -> usize {
    let digits = rng.u32(0..=(max_value + 1).ilog2() + 1);
    rng.usize(..=max_value.min(1 << digits))
}

fn compute_span(entries: &[Entry]) -> isize {
    let offsets = list_offsets(entries);
    offsets.iter().max().zip(offsets.iter().min()).map_or(0, |(high, low)| high + 1 - low)
}

/// A random stride for copies that span `span` bytes. Most results avoid overlap.
fn random_stride(rng: &mut Rng, span: isize) -> isize {
    match rng.u8(..10) {
        0 => rng.isize(-span..=span),
        1 => -span - random_log_uniform(rng, 40) as isize,
        2 => span,
        _ => span + random_log_uniform(rng, 100) as isize,
    }
}

/// A random description of at most about `budget` bytes.
fn random_description(rng: &mut Rng, origin: isize, budget: usize) -> Vec<Entry> {
    let (members, mut offset) = (1 + random_log_uniform(rng, 5), origin);
    let member_budget = budget / members;
    let member = |_| {
        let count = random_log_uniform(rng, member_budget.min(40)) + usize::from(rng.u8(..8) != 0);
        let entry = if rng.bool() && member_budget > 8 {
            let child = random_description(rng, offset, member_budget / count.max(2));
            Repeat { count, stride: random_stride(rng, compute_span(&child)), child }
        } else {
            let len = random_log_uniform(rng, member_budget / count.max(1)) + usize::from(rng.u8(..8) != 0);
            Blocks { offset, len, count, stride: random_stride(rng, len as isize) }
        };
        offset += random_stride(rng, compute_span(std::slice::from_ref(&entry)));
        entry
    };
    (0..members).map(member).collect()
}

/// The fields of a struct: their offsets and lengths, and the end of the last.
fn random_fields(rng: &mut Rng) -> (Vec<(isize, usize)>, isize) {
    let (mut end, max_len, widest_gap) = (0, random_log_uniform(rng, 40), random_log_uniform(rng, 30));
    let field = |index| {
        let offset = if index == 0 { 0 } else { end + 1 + random_log_uniform(rng, widest_gap) as isize };
        let len = 1 + random_log_uniform(rng, max_len);
        end = offset + len as isize;
        (offset, len)
    };
    let mut fields: Vec<_> = (0..4).map(field).collect();
    fields.truncate(rng.usize(2..=4));
    let (last, len) = fields[fields.len() - 1];
    if rng.u8(..5) == 0 {
        rng.shuffle(&mut fields);
    }
    (fields, last + len as isize)
}

#[test]
fn random_descriptions_match_their_offsets() {
    for_each_seed(300, |rng| {
        let origin = rng.isize(-100..100);
        let entries = random_description(rng, origin, 3000);
        check_on_every_isa(&entries, random_stride(rng, compute_span(&entries)), random_log_uniform(rng, 4), rng);
    });
}

#[test]
fn small_elements_in_large_counts() {
    for_each_seed(200, |rng| {
        let entries = random_description(rng, 0, 24);
        check_on_every_isa(&entries, random_stride(rng, compute_span(&entries)), rng.usize(..150), rng);
    });
}

#[test]
fn every_block_length() {
    for_each_seed(1, |rng| {
        for len in (1..=135).chain([255, 256, 1000, 8191, 8192]) {
            let (count, stride) = (rng.usize(2..=4 + 600 / len), random_stride(rng, len as isize));
            check_on_every_isa(&[Blocks { offset: 3, len, count, stride }], count as isize * stride, 2, rng);
            let listed = (0..count as isize + 3)
                .map(|index| make_block(index * (len as isize + 9) + rng.isize(..8).rem_euclid(8), len));
            check_on_every_isa(&listed.collect::<Vec<_>>(), 0, 1, rng);
        }
    });
}

#[test]
fn short_strides_in_rows() {
    for_each_seed(150, |rng| {
        let (len, count) = (1 + random_log_uniform(rng, 15), 2 + random_log_uniform(rng, 70));
        let row = [Blocks { offset: 0, len, count, stride: (len + 1 + random_log_uniform(rng, 20)) as isize }];
        check_on_every_isa(&row, random_stride(rng, compute_span(&row)), 1 + random_log_uniform(rng, 20), rng);
    });
}

#[test]
fn long_sparse_columns() {
    for_each_seed(1, |rng| {
        for (len, stride) in [(1, 65), (3, -72), (8, 80), (12, 80), (40, -160)] {
            check_on_every_isa(&[Blocks { offset: 0, len, count: rng.usize(2048..2500), stride }], 0, 1, rng);
        }
    });
}

#[test]
fn transposes() {
    for_each_seed(80, |rng| {
        let (len, rows, columns) = ([1, 4, 4, 8, 8, 12, 16, 16][rng.usize(..8)], rng.usize(2..36), rng.usize(2..70));
        let across = len as isize * [1, 1, 1, 1, 2, -1][rng.usize(..6)];
        let down = (columns as isize * across.abs() + rng.isize(0..70)) * if rng.u8(..5) == 0 { -1 } else { 1 };
        let column = vec![Blocks { offset: 0, len, count: rows, stride: down }];
        if rng.bool() {
            check_on_every_isa(&column, across, columns, rng);
        } else {
            check_on_every_isa(&[Repeat { count: columns, stride: across, child: column }], 0, 1, rng);
        }
    });
}

#[test]
fn index_lists() {
    for_each_seed(100, |rng| {
        let (unit, max_units, gap, mut end) =
            (1 + random_log_uniform(rng, 24), random_log_uniform(rng, 12), random_log_uniform(rng, 10), 0);
        let length = random_log_uniform(rng, 200);
        let entry = |_| {
            let (len, count) = (
                unit * (1 + random_log_uniform(rng, max_units)),
                1 + random_log_uniform(rng, 2) * random_log_uniform(rng, 1),
            );
            let (offset, stride) = (
                end + (unit * random_log_uniform(rng, gap)) as isize,
                (len + unit * random_log_uniform(rng, gap)) as isize,
            );
            end = offset + (count as isize - 1) * stride + len as isize;
            Blocks { offset, len, count, stride }
        };
        let mut entries: Vec<_> = (0..=length).map(entry).collect();
        if rng.u8(..4) == 0 {
            rng.shuffle(&mut entries);
        }
        check_on_every_isa(&entries, end, rng.usize(1..3), rng);
    });
}

#[test]
fn structs_listed_field_by_field() {
    for_each_seed(100, |rng| {
        let (fields, end) = random_fields(rng);
        let (stride, irregular) = (end + random_log_uniform(rng, 9) as isize, rng.u8(..3) == 0);
        let records: Vec<_> = (0..rng.isize(2..90)).filter(|_| !irregular || rng.bool()).collect();
        let record = |index| fields.iter().map(move |&(offset, len)| make_block(index * stride + offset, len));
        check_on_every_isa(
            &records.into_iter().flat_map(record).collect::<Vec<_>>(),
            90 * stride,
            rng.usize(1..3),
            rng,
        );
    });
}

#[test]
fn arrays_of_structs_with_many_fields() {
    for_each_seed(150, |rng| {
        let (max_len, mut end) = (1 + random_log_uniform(rng, 50), 0);
        let mut fields: Vec<_> = (0..rng.usize(2..10))
            .map(|_| {
                let (offset, len) = (end + rng.isize(1..5), rng.usize(1..=max_len));
                end = offset + len as isize;
                make_block(offset, len)
            })
            .collect();
        if rng.u8(..4) == 0 {
            rng.shuffle(&mut fields);
        }
        check_on_every_isa(&fields, random_stride(rng, end), 16 + random_log_uniform(rng, 300), rng);
    });
}

/// Open MPI may finalize in an `atexit` handler, which runs after the destructors of thread-local variables.
#[test]
fn staged_copies_work_in_a_thread_local_destructor() {
    struct CopyOnDrop;
    fn check_staged_copies() {
        let rows = [Blocks { offset: 0, len: 100, count: 700, stride: 120 }];
        check_on_every_isa(&rows, 0, 1, &mut Rng::with_seed(0));
    }
    impl Drop for CopyOnDrop {
        fn drop(&mut self) {
            check_staged_copies();
        }
    }
    thread_local!(static COPY_ON_DROP: CopyOnDrop = const { CopyOnDrop });
    // Destructors run in the reverse order of first use.
    std::thread::spawn(|| COPY_ON_DROP.with(|_| check_staged_copies())).join().unwrap();
}

#[test]
fn lists_of_equal_strided_groups() {
    for_each_seed(60, |rng| {
        let (len, count, mut offset, jitter) =
            (1 + random_log_uniform(rng, 12), rng.usize(17..25), 0, random_log_uniform(rng, 2));
        let length = rng.usize(2..12);
        let row = |_| {
            offset += (2 * len * count + 1 + random_log_uniform(rng, jitter)) as isize;
            Blocks { offset, len, count, stride: 2 * len as isize }
        };
        let entries: Vec<_> = (0..length).map(row).collect();
        check_on_every_isa(&entries, compute_span(&entries), rng.usize(1..3), rng);
    });
}

#[test]
fn sequences_of_shared_members() {
    for_each_seed(10, |rng| {
        let children = [(); 3].map(|()| random_description(rng, 0, 200));
        let member_stride = children.iter().map(|child| 3 * compute_span(child)).max().unwrap() + 1;
        let members: Vec<_> = (0..60).map(|index| (&children[rng.usize(..3)], index * member_stride)).collect();
        let element: Vec<_> = members
            .iter()
            .flat_map(|&(child, shift)| list_offsets(child).into_iter().map(move |byte| byte + shift))
            .collect();
        for &isa in Isa::available() {
            let mut builder = Builder::new();
            members.iter().for_each(|&(child, shift)| add_entries(child, shift, &mut builder));
            check_plan(&builder.finish_for(0, isa).unwrap(), &element, 1, rng);
        }
    });
}

#[test]
fn copies_between_layouts() {
    for_each_seed(100, |rng| {
        let first = random_description(rng, 5, 300);
        let second = match rng.u8(..4) {
            0 => first.clone(),
            1 => vec![make_block(7, 1 + random_log_uniform(rng, 50))],
            _ => random_description(rng, -9, 300),
        };
        let (len, skip) = (1 + random_log_uniform(rng, 40_000), random_log_uniform(rng, 500));
        let sides = [first, second].map(|entries| {
            let (element, extent) = (list_offsets(&entries), compute_span(&entries));
            let start = skip + random_log_uniform(rng, 2) * element.len();
            let all = repeat_offsets(&element, (start + len).div_ceil(element.len().max(1)), extent);
            (compile(&entries, extent, Isa::best()), start, all)
        });
        if sides.iter().all(|(plan, ..)| plan.size() != 0) {
            let [one, other] = sides.each_ref().map(|(plan, start, all)| (plan, *start, &all[*start..start + len]));
            check_copy(one, other, rng);
            check_copy(other, one, rng);
        }
    });
}

#[test]
fn absolute_addresses_join_distant_arrays() {
    for_each_seed(40, |rng| {
        let mut stack = [0u8; 4096];
        let mut heap = vec![0u8; 4096];
        let length = 1 + random_log_uniform(rng, 60) as isize;
        let entries: Vec<_> =
            (0..length).map(|index| make_block(index * 64 + rng.isize(0..40), 4 << rng.u8(..2))).collect();
        let arrays = [&mut stack[..], &mut heap].map(|array| {
            rng.fill(array);
            &*array
        });
        let offsets = list_offsets(&entries);
        let expected: Vec<_> =
            arrays.iter().flat_map(|array| offsets.iter().map(|&offset| array[offset as usize])).collect();
        for &isa in Isa::available() {
            let mut builder = Builder::new();
            arrays
                .iter()
                .for_each(|array| add_entries(&entries, array.as_ptr().expose_provenance() as isize, &mut builder));
            let plan = builder.finish_for(0, isa).unwrap();
            for _ in 0..6 {
                let mut packed = vec![0; plan.size()];
                // SAFETY: the offsets are addresses within the two arrays.
                unsafe { plan.pack(std::ptr::null(), 0, packed.as_mut_ptr(), packed.len()) };
                assert_eq!(packed, expected, "{plan:?}");
            }
        }
    });
}

#[test]
fn index_lists_compile_in_one_pass_or_not_at_all() {
    let compiled = std::cell::Cell::new(0);
    for_each_seed(300, |rng| {
        let (unit, mut next) = (*rng.choice(&[1, 4, 12]).unwrap(), rng.isize(-99..99));
        let mut groups: Vec<_> = (0..rng.usize(1..60))
            .map(|_| {
                let (len, count) = (unit * rng.usize(1..3), rng.usize(1..4));
                let group = Strided { offset: next, len, count, stride: (len + rng.usize(..9)) as isize };
                next += group.stride * count as isize;
                group
            })
            .collect();
        if rng.bool() {
            groups.reverse();
        }
        let bytes = |group: &Strided| {
            repeat_offsets(&Vec::from_iter(group.offset..group.offset + group.len as isize), group.count, group.stride)
        };
        let element: Vec<_> = groups.iter().flat_map(bytes).collect();
        if let Some(plan) = Builder::compile_index_list(groups.iter().copied(), element.len(), 1 << 13) {
            assert_eq!(plan.true_bounds(), *element.iter().min().unwrap()..element.iter().max().unwrap() + 1);
            check_plan(&plan, &element, 2, rng);
            compiled.set(compiled.get() + 1);
        }
        let last = groups.pop().unwrap();
        for invalid_group in [
            Strided { len: 0, ..last },
            Strided { count: usize::MAX, ..last },
            Strided { offset: isize::MIN, ..last },
            Strided { count: 2, stride: isize::MAX, ..last },
        ] {
            let groups = [&groups[..], &[invalid_group]].concat();
            assert!(Builder::compile_index_list(groups.into_iter(), element.len(), 0).is_none());
        }
    });
    assert!(compiled.get() > 100);
}
