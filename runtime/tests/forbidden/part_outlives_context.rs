//! Nor its context.

fn program(world: &lamellae::World) {
    let (region, context) = (world.region::<u8>(1).unwrap(), world.context().unwrap());
    let part = region.at(0).via(&context);
    drop(context);
    part.put_value(0, 1);
}

fn main() {}
