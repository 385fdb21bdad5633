//! Compiles random Open MPI datatype descriptions, both valid and corrupt.

use fastrand::Rng;

use super::*;

const BASIC_SIZES: [usize; 9] = [0, 0, 0, 0, 1, 2, 4, 8, 16];

fn make_entry(kind: u16, count: u32, block_len: usize, extent: isize, displacement: isize) -> Entry {
    Entry { flags: 0, kind, count, block_len, extent, displacement }
}

/// Adds a few entries, and returns the offset of each byte that they describe.
fn append_random_entries(rng: &mut Rng, depth: usize, entries: &mut Vec<Entry>) -> Vec<isize> {
    let (mut offsets, is_uniform) = (Vec::new(), rng.bool());
    for _ in 0..rng.usize(..if is_uniform { 20 } else { 4 }) {
        let (count, stride, start) =
            (if is_uniform { 1 } else { rng.u32(..4) }, rng.isize(-40..40), rng.isize(-200..200));
        let iteration_offsets = if !is_uniform && depth < 3 && rng.bool() {
            // Open MPI leaves the upper 32 bits of a loop's iteration count uninitialized.
            entries.push(make_entry(
                abi::ENTRY_LOOP,
                rng.u32(..),
                rng.usize(..) << 32 | count as usize,
                rng.isize(..),
                stride,
            ));
            let inner = append_random_entries(rng, depth + 1, entries);
            entries.push(make_entry(abi::ENTRY_END_LOOP, rng.u32(..), rng.usize(..), rng.isize(..), rng.isize(..)));
            inner
        } else {
            let (kind, len) =
                if is_uniform { (6, 2) } else { (rng.usize(FIRST_BASIC_TYPE_ID..BASIC_SIZES.len()), rng.usize(..4)) };
            entries.push(make_entry(kind as u16, count, len, stride, start));
            (start..start + (len * BASIC_SIZES[kind]) as isize).collect()
        };
        offsets.extend(
            (0..count as isize)
                .flat_map(|iteration| iteration_offsets.iter().map(move |offset| offset + iteration * stride)),
        );
    }
    offsets
}

fn list_offsets(plan: &Plan, first: usize, len: usize) -> Vec<isize> {
    let mut offsets = Vec::new();
    plan.for_each_strided(first, len, |group| {
        let starts = (0..group.count as isize).map(|index| group.offset + index * group.stride);
        offsets.extend(starts.flat_map(|start| start..start + group.len as isize));
    });
    offsets
}

#[test]
fn valid_descriptions_list_their_bytes_in_order() {
    for seed in 0..5000 {
        let mut entries = Vec::new();
        let expected = append_random_entries(&mut Rng::with_seed(seed), 0, &mut entries);
        let plan = compile_entries(&entries, &BASIC_SIZES, 64).unwrap();
        assert_eq!(list_offsets(&plan, 0, plan.size()), expected, "seed {seed}");
    }
}

/// Arithmetic that overflows panics in a test build.
#[test]
fn corrupt_descriptions_are_rejected_or_stay_within_their_bounds() {
    let (mut compiled, mut errors) = (0, std::collections::BTreeSet::new());
    for seed in 0..20_000 {
        let (rng, mut entries) = (&mut Rng::with_seed(seed), Vec::new());
        append_random_entries(rng, 0, &mut entries);
        let extreme =
            |rng: &mut Rng| (1isize << rng.u32(..64)).wrapping_add(rng.isize(-2..3)).wrapping_mul(rng.isize(-1..2));
        for _ in 0..entries.len().min(3) {
            let index = rng.usize(..entries.len());
            match rng.u8(..5) {
                0 => entries[index].kind = rng.u16(..12),
                1 => entries[index].count = extreme(rng) as u32,
                2 => entries[index].block_len = extreme(rng) as usize,
                3 => entries[index].extent = extreme(rng),
                _ => entries[index].displacement = extreme(rng),
            }
        }
        match compile_entries(&entries, &BASIC_SIZES, extreme(rng)) {
            Ok(plan) if plan.size() > 0 => {
                for index in [0, rng.usize(..plan.size()), plan.size() - 1] {
                    assert!(plan.true_bounds().contains(&list_offsets(&plan, index, 1)[0]), "seed {seed}");
                }
                compiled += 1;
            }
            Ok(_) => {}
            Err(error) => _ = errors.insert(error.to_string()),
        }
    }
    assert!(compiled > 2000, "{compiled} compiled");
    for cause in ["overflow", "in pairs", "unknown basic type"] {
        assert!(errors.iter().any(|error| error.contains(cause)), "{errors:?}");
    }
}
