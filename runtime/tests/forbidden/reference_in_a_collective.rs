//! A reference would mean nothing on another PE.

fn program(world: &lamellae::World) {
    world.all_gather([&1u8]);
}

fn main() {}
