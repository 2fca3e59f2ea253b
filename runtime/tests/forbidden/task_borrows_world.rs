//! A task may outlive whatever lent the world to the code that spawns it.

fn program(world: &lamellae::World) {
    world.spawn(async move { world.my_pe() });
}

fn main() {}
