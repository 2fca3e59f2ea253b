//! A put that may be forgotten cannot borrow its source.

fn program(world: &lamellae::World) {
    std::mem::forget(world.region::<u8>(1).unwrap().at(0).put_async(0, &[1]));
}

fn main() {}
