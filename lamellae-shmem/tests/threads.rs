//! The transport alone, with a thread for each PE. The runtime's tests run the same suite on real processes.

use std::sync::{Arc, Barrier, mpsc};
use std::time::Duration;

use lamellae_core::bootstrap::Threads;
use lamellae_core::{Blocking, Bootstrap, CommInfo, CommMem, CommProgress, CommShutdown, Error, Lane, conformance};
use lamellae_shmem::{Options, Shmem};

fn each<I: Send + 'static>(inputs: Vec<I>, pe: impl Fn(I) + Clone + Send + 'static) {
    let (count, (done, results)) = (inputs.len(), mpsc::channel());
    for input in inputs {
        let (pe, done) = (pe.clone(), done.clone());
        std::thread::spawn(move || {
            pe(input);
            done.send(())
        });
    }
    drop(done);
    (0..count).for_each(|_| results.recv_timeout(Duration::from_secs(60)).expect("a PE panicked or hung"));
}

fn conform(transport: Shmem) {
    assert_eq!(conformance::run(&transport).unwrap().not_run, ["registered memory"]);
}

#[test]
fn local_conforms() {
    for pes in [1, 2, 3, 8] {
        each(Shmem::local(pes, &Options::default()).unwrap(), conform);
    }
}

#[test]
fn named_arenas_with_tiny_queues_conform() {
    let mut options = Options::default();
    options.queue_size = 0;
    each(Threads::group(3), move |bootstrap| conform(Shmem::open(&bootstrap, &options).unwrap()));
}

#[test]
fn arenas_are_private_and_unlinked_once_open() {
    each(Threads::group(2), |bootstrap| {
        let _transport = Shmem::open(&bootstrap, &Options::default()).unwrap();
        let modes = std::fs::read_dir("/proc/self/fd").unwrap().flatten().filter_map(|fd| {
            let target = std::fs::read_link(fd.path()).ok()?.to_string_lossy().into_owned();
            let ours = target.starts_with("/dev/shm/") && target.ends_with("(deleted)");
            std::fs::metadata(fd.path()).ok().filter(|_| ours).map(|file| std::os::unix::fs::MetadataExt::mode(&file))
        });
        let modes: Vec<_> = modes.collect();
        assert!(modes.len() >= 2 && modes.iter().all(|mode| mode & 0o777 == 0o600), "{modes:?}");
    });
}

#[test]
fn different_queue_sizes_are_refused_on_every_pe() {
    each(Threads::group(2), |bootstrap| {
        let mut options = Options::default();
        options.queue_size <<= bootstrap.rank();
        assert!(Shmem::open(&bootstrap, &options).unwrap_err().to_string().contains("same queue size"));
    });
}

#[test]
fn a_dropped_peer_fails_waiting_calls() {
    let mut pes = Shmem::local(3, &Options::default()).unwrap();
    drop(pes.remove(1));
    each(pes, |transport| {
        let received = Blocking::new(&transport).unwrap().receive(Lane::Bulk);
        assert!(matches!(received, Err(Error::PeerFailed { pe: 1, .. })), "{received:?}");
        assert!(matches!(transport.barrier(), Err(Error::PeerFailed { pe: 1, .. })));
    });
}

#[test]
fn it_opens_twice_at_once_and_again() {
    each(Threads::group(2), |bootstrap| {
        assert_eq!(conformance::run_instances(|| Shmem::open(&bootstrap, &Options::default())), Ok(true));
    });
}

#[test]
fn a_shutdown_does_not_pass_for_a_barrier() {
    for pes in [2, 3, 8] {
        let all_past = Arc::new(Barrier::new(pes));
        each(Shmem::local(pes, &Options::default()).unwrap(), move |transport| {
            transport.barrier().unwrap();
            // The failure below would also reach a PE that has yet to leave that barrier.
            all_past.wait();
            let error = if transport.my_pe() == 1 { transport.shutdown() } else { transport.barrier() }.unwrap_err();
            assert!(matches!(error, Error::PeerFailed { .. }) || error.to_string().contains("PE 1 called `shutdown`"));
        });
    }
}

#[test]
fn a_key_is_only_its_owners() {
    let pes = Shmem::local(2, &Options::default()).unwrap();
    let keys = pes.iter().map(|pe| pe.create_segment(64).unwrap().key).collect::<Vec<_>>();
    assert!(pes[0].attach(1, &keys[1]).is_ok() && matches!(pes[0].attach(1, &keys[0]), Err(Error::Corrupt(_))));
}

/// Gives each PE the rank that its function makes of the right one.
struct Renumbered(Threads, fn(usize) -> usize);

impl Bootstrap for Renumbered {
    fn rank(&self) -> usize {
        self.1(self.0.rank())
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn all_gather(&self, mine: &[u8], idle: &mut dyn FnMut()) -> Result<Vec<Vec<u8>>, Error> {
        self.0.all_gather(mine, idle)
    }

    fn abort(&self, status: u8, message: &str) {
        self.0.abort(status, message);
    }
}

#[test]
fn wrong_ranks_are_refused_on_every_pe() {
    for wrong in [|rank| rank + 1, |_| 0, |rank| 2 - rank] {
        each(Threads::group(3), move |bootstrap| {
            let error = Shmem::open(&Renumbered(bootstrap, wrong), &Options::default()).unwrap_err();
            assert!(error.to_string().contains("count ranks from 0"), "{error}");
        });
    }
}
