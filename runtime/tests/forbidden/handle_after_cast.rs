//! A cast takes the handle, so atomics of two widths never meet.

fn program(world: &lamellae::World) {
    let region = world.region::<u64>(1).unwrap();
    let halves = region.cast::<u32>();
    region.at(0).add(0, 1);
}

fn main() {}
