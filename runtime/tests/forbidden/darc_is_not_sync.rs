//! A `Darc`'s value is shared with handlers on other threads.

fn program(world: &lamellae::World) {
    world.darc(std::cell::Cell::new(0));
}

fn main() {}
