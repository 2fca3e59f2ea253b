//! Lamellae beside another GPU library: each PE sends a `cudarc` buffer to the next PE's, on a `cudarc` stream.
//!
//!     LAMELLAE_PES=2 cargo run --release --features cudarc --bin beside_cudarc
//!
//! Only a device region can be the remote end of a transfer, so the data passes through one.

use anyhow::{Result, ensure};
use cudarc::driver::{CudaContext, DevicePtr, DevicePtrMut};
use lamellae::World;
use lamellae::gpu::Vendor;

const LEN: usize = 1 << 18;

fn values(pe: usize) -> Vec<u32> {
    (pe * LEN..(pe + 1) * LEN).map(|value| value as u32).collect()
}

fn main() -> Result<()> {
    lamellae::run(exchange)
}

fn exchange(world: &World) -> Result<()> {
    let (me, pes, device) = (world.my_pe(), world.num_pes(), world.gpu()?);
    let (next, previous) = ((me + 1) % pes, (me + pes - 1) % pes);
    ensure!(device.vendor() == Vendor::Cuda, "cudarc needs an NVIDIA GPU, and this PE uses {device:?}");

    // Both libraries use the device's primary context, so each can use the other's pointers and streams.
    let theirs = CudaContext::new(device.ordinal())?.new_stream()?;
    let (sent, mut received) = (theirs.clone_htod(&values(me))?, theirs.alloc_zeros::<u32>(LEN)?);
    let (inbox, arrived) = (world.device_region::<u32>(LEN)?, world.device_region::<u64>(1)?);
    {
        let ((source, _reading), (target, _writing)) = (sent.device_ptr(&theirs), received.device_ptr_mut(&theirs));
        // SAFETY: each buffer has `LEN` elements on this device. They and the stream outlive the barrier.
        unsafe {
            let stream = device.stream_from_raw(theirs.cu_stream().cast());
            inbox.at(next).on(&stream).put_from_raw(0, source, LEN)?;
            arrived.at(next).on(&stream).signal(0, 1)?;
            arrived.wait_until_at_least(&stream, 0, 1)?;
            inbox.local().on(&stream).get_into_raw(0, target, LEN)?;
        }
        world.barrier()?;
    }

    ensure!(theirs.clone_dtoh(&received)? == values(previous), "PE {me} received the wrong values");
    world.barrier()?;
    if me == 0 {
        println!("{pes} PE(s) passed {LEN} values between cudarc buffers on {}", device.name());
    }
    Ok(())
}
