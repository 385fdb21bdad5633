//! Constructors of typical application layouts. `bytes` is the approximate size of the data, without gaps.

use super::layout::Layout;

pub type Shape = fn(usize) -> Layout;

/// One layout from each family.
pub const FAMILIES: [(&str, Shape); 6] = [
    ("column", column),
    ("halo", |bytes| grid_face(&Layout::float(), bytes, 3, 24)),
    ("particles", particles),
    ("mesh-points", |bytes| scattered(&Layout::float(), bytes, 1)),
    ("rgb-of-rgba", |bytes| Layout::byte().vector(bytes / 3, 3, 4)),
    ("triangle", triangle),
];

/// Modeled on the messages of the applications in DDTBench (Schneider, Gerstenberger and Hoefler).
pub const APPLICATIONS: [(&str, Shape); 7] = [
    ("milc", lattice_slice),
    ("nas-lu", |bytes| Layout::double().repeated(5).vector(bytes / 40, 1, 14)),
    ("nas-mg", |bytes| grid_face(&Layout::double(), bytes, 1, 34)),
    ("wrf", weather_halos),
    ("specfem3d", |bytes| scattered(&Layout::float(), bytes, 3)),
    ("lammps", atoms),
    ("fft", transpose),
];

pub fn column(bytes: usize) -> Layout {
    Layout::double().vector(bytes / 8, 1, 12)
}

pub fn rows(bytes: usize) -> Layout {
    Layout::double().vector(bytes / 512, 64, 72)
}

/// Position, identifier, charge and type of each particle, skipping the velocity field between them.
pub fn particles(bytes: usize) -> Layout {
    let (double, int, float, byte) = (Layout::double(), Layout::int(), Layout::float(), Layout::byte());
    let particle = Layout::structure(&[(&double, 0, 3), (&int, 48, 1), (&float, 52, 1), (&byte, 56, 1)], 64);
    particle.repeated(bytes / particle.size())
}

/// The face of a grid with the largest stride: `depth` cells from each row of `row_length` cells.
fn grid_face(cell: &Layout, bytes: usize, depth: usize, row_length: usize) -> Layout {
    let side = (bytes / cell.size() / depth).isqrt();
    cell.subarray([side + 2, side + 2, row_length], [side, side, depth], [1; 3])
}

/// A pseudorandom subset of about 40% of the items, each of `width` elements.
fn scattered(element: &Layout, bytes: usize, width: usize) -> Layout {
    let mut next = 0;
    let blocks = (0..bytes / element.size() / width).map(|index| {
        let start = next * width;
        next += 1 + (super::data::hash_index(index as u64) % 4) as usize;
        (start, width)
    });
    element.indexed(&blocks.collect::<Vec<_>>())
}

fn triangle(bytes: usize) -> Layout {
    let side = (bytes / 4).isqrt();
    Layout::double().indexed(&(0..side).map(|row| (row * side, row + 1)).collect::<Vec<_>>())
}

fn transpose(bytes: usize) -> Layout {
    let side = (bytes / 16).isqrt();
    Layout::complex().vector(side, 1, side).resized(16).repeated(side)
}

/// Vectors of three complex floats, from the even and the odd sites of a four-dimensional lattice.
fn lattice_slice(bytes: usize) -> Layout {
    let sites = bytes / 24 / 2;
    let rows = sites.isqrt();
    let parity = Layout::float().repeated(6).vector(rows, sites / rows, 4 * (sites / rows));
    parity.vector(2, 1, 2)
}

fn weather_halos(bytes: usize) -> Layout {
    let field = grid_face(&Layout::float(), bytes / 4, 3, 40);
    separate_arrays(&[&field; 4])
}

/// The entries of one subset of atoms in the arrays of positions, charges, tags, types and masks.
fn atoms(bytes: usize) -> Layout {
    let count = bytes / 44;
    let position = scattered(&Layout::double(), count * 24, 3);
    let charge = scattered(&Layout::double(), count * 8, 1);
    let label = scattered(&Layout::int(), count * 4, 1);
    separate_arrays(&[&position, &charge, &label, &label, &label])
}

fn separate_arrays(arrays: &[&Layout]) -> Layout {
    let mut end = 0;
    let mut fields = Vec::new();
    for &array in arrays {
        fields.push((array, end, 1));
        end += array.span(1).next_multiple_of(64);
    }
    Layout::structure(&fields, end)
}
