//! Jobs of real processes that use the crate without the runtime.

pub mod drivers;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use lamellae_core::{Blocking, Bootstrap, CommMem, CommProgress, Error, RemoteSegment, Result, Segment};
use lamellae_gpu::{Device, Gpu, Options};
use lamellae_shmem::Shmem;

/// A bootstrap through files in the run's folder.
pub struct Files {
    folder: PathBuf,
    rank: usize,
    size: usize,
    round: AtomicUsize,
}

impl Bootstrap for Files {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&self, mine: &[u8], idle: &mut dyn FnMut()) -> Result<Vec<Vec<u8>>> {
        let (round, deadline) = (self.round.fetch_add(1, Relaxed), Instant::now() + Duration::from_secs(60));
        let path = |rank| self.folder.join(format!("{round}-{rank}"));
        let draft = path(self.rank).with_extension("draft");
        std::fs::write(&draft, mine).and_then(|()| std::fs::rename(&draft, path(self.rank))).unwrap();
        let read = |rank| loop {
            match std::fs::read(path(rank)) {
                Ok(bytes) => return Ok(bytes),
                Err(_) if Instant::now() > deadline => return Err(Error::Bootstrap(format!("PE {rank} is late"))),
                Err(_) => idle(),
            }
            std::thread::sleep(Duration::from_micros(100));
        };
        (0..self.size).map(read).collect()
    }

    fn abort(&self, _: u8, message: &str) {
        panic!("{message}");
    }
}

/// One process of a job.
pub struct Pe {
    pub me: usize,
    pub next: usize,
    pub files: Files,
}

/// An open transport and its device.
pub struct Node {
    pub gpu: Gpu,
    pub device: Device,
}

pub fn options() -> Options {
    let mut options = Options::default();
    options.vendor = drivers::vendor();
    options
}

impl Pe {
    /// This process, if a test started it.
    pub fn here(pes: usize) -> Option<Self> {
        let (folder, me) = (drivers::folder()?, std::env::var("GPU_TEST_PE").unwrap().parse().unwrap());
        let files = Files { folder, rank: me, size: pes, round: AtomicUsize::new(0) };
        Some(Self { me, next: (me + 1) % pes, files })
    }

    /// Opens the transport, with PEs taking the devices in turn.
    pub fn open_with(&self, adjust: impl FnOnce(&mut Options)) -> Node {
        let mut options = options();
        options.device = self.me % Device::count(&options).unwrap();
        adjust(&mut options);
        let device = Device::open(&options).unwrap();
        let carrier = Shmem::open(&self.files, &Default::default()).unwrap();
        Node { gpu: Gpu::open(Arc::new(carrier), &device, &options).unwrap(), device }
    }

    pub fn open(&self) -> Node {
        self.open_with(|_| ())
    }

    /// Creates a segment on every PE, and returns this PE's with the next PE's key.
    pub fn create(&self, gpu: &Gpu, len: usize) -> (Segment, Vec<u8>) {
        let segment = gpu.create_segment(len).unwrap();
        let key = self.files.all_gather(&segment.key, &mut || ()).unwrap().swap_remove(self.next);
        (segment, key)
    }

    /// Creates a segment on every PE, and attaches this PE's and the next PE's.
    pub fn ring(&self, gpu: &Gpu, len: usize) -> (Segment, RemoteSegment, RemoteSegment) {
        let (segment, key) = self.create(gpu, len);
        let (own, next) = (gpu.attach(self.me, &segment.key).unwrap(), gpu.attach(self.next, &key).unwrap());
        (segment, own, next)
    }
}

/// Starts `pes` processes of the calling test on each driver.
pub fn start(pes: usize, variables: &[(&str, &str)]) -> impl Iterator<Item = drivers::Run> {
    drivers::runs().map(move |mut run| {
        (0..pes).for_each(|pe| run.start(&[variables, &[("GPU_TEST_PE", &pe.to_string())]].concat()));
        run
    })
}

/// Runs `body` in `pes` processes on each driver.
pub fn job_with(pes: usize, variables: &[(&str, &str)], body: impl FnOnce(&Pe)) {
    match Pe::here(pes) {
        Some(pe) => body(&pe),
        None => start(pes, variables).for_each(|run| drop(run.pass())),
    }
}

pub fn job(pes: usize, body: impl FnOnce(&Pe)) {
    job_with(pes, &[], body);
}

/// Puts words, and returns when they are reusable.
pub fn put(link: &Blocking<'_>, target: &RemoteSegment, index: usize, words: &[u64]) -> Result<()> {
    assert!((index + words.len()) * 8 <= target.len);
    // SAFETY: the range was just checked, and the tests complete their puts before they detach.
    unsafe { link.put(target, index * 8, bytemuck::cast_slice(words)) }
}

pub fn get(link: &Blocking<'_>, source: &RemoteSegment) -> Result<Vec<u64>> {
    let mut words = vec![u64::MAX; source.len / 8];
    // SAFETY: the range is the whole segment.
    unsafe { link.get(source, 0, bytemuck::cast_slice_mut(&mut words)) }.map(|()| words)
}

pub fn settle(gpu: &Gpu, link: &Blocking<'_>) {
    link.quiet().and_then(|()| gpu.barrier()).unwrap();
}
