//! Atomics are 32 or 64 bits wide.

fn program(world: &lamellae::World) {
    world.region::<u8>(1).unwrap().at(0).fetch_add(0, 1);
}

fn main() {}
