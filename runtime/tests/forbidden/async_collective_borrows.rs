//! Nor can a collective.

fn program(world: &lamellae::World) {
    let mut data = [1u8; 4];
    std::mem::forget(world.all_reduce_async(&mut data, lamellae::Sum));
}

fn main() {}
