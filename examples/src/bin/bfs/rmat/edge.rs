//! The edges of the R-MAT graph of the Graph 500 benchmark, each from its number alone.

pub const EDGES_PER_VERTEX: u64 = 16;

/// The chances of the first one, two and three quadrants, out of 65,536: 0.57, 0.19 and 0.19.
const QUADRANTS: [u16; 3] = [37_356, 49_807, 62_259];

/// Each bit of the two ids comes from the choice of a quadrant of the adjacency matrix.
pub fn edge(scale: u32, number: u64) -> [u64; 2] {
    let (mut random, mut draws, mut ends) =
        (fastrand::Rng::with_seed(number.wrapping_mul(0xd134_2543_de82_ef95)), 0, [0; 2]);
    for bit in 0..scale {
        draws = if bit % 4 == 0 { random.u64(..) } else { draws >> 16 };
        let quadrant = QUADRANTS.iter().filter(|&&limit| draws as u16 >= limit).count() as u64;
        ends = [ends[0] << 1 | quadrant >> 1, ends[1] << 1 | quadrant & 1];
    }
    ends
}
