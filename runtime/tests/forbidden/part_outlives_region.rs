//! A part does not outlive its region.

fn program(world: &lamellae::World) {
    let region = world.region::<u8>(1).unwrap();
    let part = region.at(0);
    drop(region);
    part.put_value(0, 1);
}

fn main() {}
