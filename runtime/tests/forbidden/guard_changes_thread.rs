//! A mutex's guard marks its own thread, and stays there.

fn program(world: &lamellae::World) {
    static LOCK: lamellae::Mutex<u8> = lamellae::Mutex::new(0);
    let guard = LOCK.lock();
    std::thread::spawn(move || drop(guard));
}

fn main() {}
