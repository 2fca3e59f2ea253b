//! So it is not lent mutably.

fn program(world: &lamellae::World) {
    let mut darc = world.darc(0).unwrap();
    *darc = 1;
}

fn main() {}
