//! Nobody writes to a read-only array.

fn program(array: lamellae::Array<u64, lamellae::array::ReadOnly>) {
    array.store(0, 1);
}

fn main() {}
