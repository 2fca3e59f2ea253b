//! Elements are plain data, because a peer may store any bits.

fn program(world: &lamellae::World) {
    world.region::<bool>(1);
}

fn main() {}
