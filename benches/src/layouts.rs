//! Layouts that applications send. Each packs to about `bytes` and has no negative offset.

use tandem_datatype::{Layout, LayoutError, Order};

type LayoutResult = Result<Layout, LayoutError>;
pub type LayoutConstructor = fn(bytes: usize) -> LayoutResult;

pub const LAYOUTS: &[(&str, LayoutConstructor)] = &[
    ("real_parts", |bytes| make_strided(bytes, 4, 8)),
    ("rgb_of_rgba", |bytes| make_strided(bytes, 3, 4)),
    ("column", |bytes| make_strided(bytes, 8, 104)),
    ("cell_face", |bytes| make_strided(bytes, 40, 200)),
    ("rows", |bytes| make_strided(bytes, 600, 792)),
    ("halo", make_halo),
    ("lattice_face", make_lattice_face),
    ("transpose_complex", |bytes| make_transpose(bytes, 16)),
    ("transpose_double", |bytes| make_transpose(bytes * 9 / 8, 8)),
    ("particles", |bytes| Layout::contiguous(bytes / 33, &make_particle()?)),
    ("picked_particles", |bytes| Layout::indexed_block(1, &random_indices(bytes / 33), &make_particle()?)),
    ("mesh_points", |bytes| Layout::indexed_block(1, &random_indices(bytes / 4), &Layout::bytes(4)?)),
    ("atom_coords", |bytes| Layout::indexed_block(1, &random_indices(bytes / 24), &Layout::bytes(24)?)),
    ("atom_arrays", make_atom_arrays),
    ("triangle", make_triangle),
];

fn make_strided(bytes: usize, len: usize, stride: isize) -> LayoutResult {
    Layout::hvector(bytes / len, 1, stride, &Layout::bytes(len)?)
}

/// Three planes across the fastest dimension of a grid, as in WRF.
fn make_halo(bytes: usize) -> LayoutResult {
    let side = (bytes / 12).isqrt();
    Layout::subarray(&[side + 2, side + 2, 23], &[side, side, 3], &[1, 1, 3], Order::C, &Layout::bytes(4)?)
}

/// A face of a four-dimensional lattice of color vectors with ghost sites, as in MILC.
fn make_lattice_face(bytes: usize) -> LayoutResult {
    let side = (1..).take_while(|side| side * side * side * 24 <= bytes).last().unwrap_or(1);
    Layout::subarray(&[side + 2, side + 2, side + 2, 6], &[side, side, side, 1], &[1; 4], Order::C, &Layout::bytes(24)?)
}

/// A square matrix by columns, as in an FFT.
fn make_transpose(bytes: usize, len: usize) -> LayoutResult {
    let side = (bytes / len).isqrt();
    let column = Layout::vector(side, 1, side as isize, &Layout::bytes(len)?)?;
    Layout::contiguous(side, &Layout::resized(0, len as isize, &column)?)
}

fn make_particle() -> LayoutResult {
    let fields = Layout::hindexed(&[24, 4, 4, 1], &[0, 32, 48, 56], &Layout::bytes(1)?)?;
    Layout::resized(0, 72, &fields)
}

/// Ascending indices with short random gaps.
fn random_indices(count: usize) -> Vec<isize> {
    let (mut rng, mut next) = (fastrand::Rng::with_seed(1), -1);
    let next_index = |_| {
        next += rng.isize(1..=5);
        next
    };
    (0..count).map(next_index).collect()
}

/// The same atoms out of arrays of positions, tags, kinds and charges, as in LAMMPS.
fn make_atom_arrays(bytes: usize) -> LayoutResult {
    let (atoms, mut arrays, mut starts, mut end) = (random_indices(bytes / 40), Vec::new(), Vec::new(), 0);
    for len in [24, 4, 4, 8] {
        arrays.push(Layout::indexed_block(1, &atoms, &Layout::bytes(len)?)?);
        starts.push(end);
        end += (atoms.len() * 5 * len) as isize;
    }
    Layout::structure(&[1; 4], &starts, &arrays)
}

fn make_triangle(bytes: usize) -> LayoutResult {
    let side = (bytes / 4).isqrt();
    let (lens, starts): (Vec<_>, Vec<_>) = (0..side).map(|row| (row + 1, (row * side) as isize)).unzip();
    Layout::indexed(&lens, &starts, &Layout::bytes(8)?)
}
