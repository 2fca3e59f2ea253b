//! Memory that a peer may write is lent only to `unsafe` code.

fn program(world: &lamellae::World) {
    world.region::<u8>(1).unwrap().local().as_slice();
}

fn main() {}
