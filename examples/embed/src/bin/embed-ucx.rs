//! The tiny runtime over UCX.

fn main() -> anyhow::Result<()> {
    lamellae_embed::main(lamellae_ucx::Ucx::open)
}
