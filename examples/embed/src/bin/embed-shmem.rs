//! The tiny runtime over shared memory.

fn main() -> anyhow::Result<()> {
    lamellae_embed::main(lamellae_shmem::Shmem::open)
}
