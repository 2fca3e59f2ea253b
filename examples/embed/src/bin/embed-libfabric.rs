//! The tiny runtime over libfabric.

fn main() -> anyhow::Result<()> {
    lamellae_embed::main(lamellae_libfabric::Libfabric::open)
}
