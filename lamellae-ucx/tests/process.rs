//! What the transport does to its process. There is one test, so that nothing else runs beside it.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use lamellae_core::bootstrap::Threads;
use lamellae_core::{Atomic, AtomicOp, AtomicType, Blocking, Bootstrap, CommMem, CommProgress, CommShutdown};
use lamellae_ucx::{Options, Ucx};

/// Each signal's handler, and this thread's stack for them.
fn signal_handlers() -> (Vec<usize>, usize) {
    // SAFETY: all zeroes is a valid `sigaction` and `stack_t`, and with a null new value each call only reads.
    unsafe {
        let (mut action, mut stack) = (std::mem::zeroed::<libc::sigaction>(), std::mem::zeroed::<libc::stack_t>());
        libc::sigaltstack(std::ptr::null(), &mut stack);
        let handler = |signal| {
            libc::sigaction(signal, std::ptr::null(), &mut action);
            action.sa_sigaction
        };
        ((1..32).map(handler).collect(), stack.ss_sp.addr())
    }
}

/// The local addresses of this process's TCP sockets, in the kernel's notation.
fn socket_addresses() -> Vec<String> {
    let links = std::fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| entry.ok()?.path().read_link().ok());
    let links: Vec<_> = links.map(|link| link.to_string_lossy().into_owned()).collect();
    let tables = ["tcp", "tcp6"].map(|name| std::fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default());
    let rows = tables.iter().flat_map(|table| table.lines()).map(|line| line.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| links.contains(&format!("socket:[{}]", row[9]))).map(|row| row[1].to_owned()).collect()
}

fn pe(bootstrap: Threads) {
    let mut options = Options::default();
    let settings = [("TCP_PORT_RANGE", "20480-20735")];
    options.settings = settings.map(|(name, value)| (name.into(), value.into())).into();
    options.link_timeout = Some(Duration::MAX);
    let ucx = Ucx::open(&bootstrap, &options).unwrap();
    // Each worker listens on a port of its own, and two contexts at a time need two workers.
    let keys = bootstrap.all_gather(&ucx.create_segment(4096).unwrap().key, &mut || drop(ucx.poll())).unwrap();
    let target = ucx.attach(1 - bootstrap.rank(), &keys[1 - bootstrap.rank()]).unwrap();
    for _ in 0..5 {
        for link in &[(); 2].map(|()| Blocking::new(&ucx).unwrap()) {
            // SAFETY: the word is inside the segment.
            unsafe { link.fetch(&target, 0, Atomic::new(AtomicType::U64, AtomicOp::Add, 1)) }.unwrap();
        }
    }
    ucx.barrier().unwrap();
    let addresses = socket_addresses();
    assert!(addresses.len() >= 4 && addresses.iter().all(|it| it.starts_with("0100007F:")), "{addresses:?}");
    let ports: BTreeSet<_> = addresses.iter().filter(|it| it.starts_with("0100007F:50")).collect();
    assert_eq!(ports.len(), 4, "expected two workers on each PE, within the range of ports: {addresses:?}");
    // The first moments may still be spent on connecting.
    let (start, span, mut turns) = (Instant::now(), Duration::from_secs(2), 0);
    while let Some(left) = span.checked_sub(start.elapsed()) {
        ucx.poll().unwrap();
        ucx.arm(&[]).into_iter().for_each(|ticket| ucx.sleep(ticket, left));
        turns += usize::from(left < span / 2);
    }
    assert!(turns < 20, "an idle PE woke {turns} times");
    bootstrap.all_gather(&[], &mut || ()).unwrap();
    ucx.shutdown().unwrap();
}

#[test]
fn it_loads_late_sleeps_binds_loopback_only_and_leaves_no_handler_or_socket() {
    // SAFETY: this only has the kernel end the process if the test hangs.
    unsafe { libc::alarm(60) };
    assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libucs.so"));
    let handlers = signal_handlers();
    assert!(lamellae_ucx::version().unwrap().starts_with("1."));
    assert_eq!(signal_handlers(), handlers);
    std::thread::scope(|scope| Threads::group(2).into_iter().for_each(|end| drop(scope.spawn(|| pe(end)))));
    assert_eq!((signal_handlers(), socket_addresses()), (handlers, vec![]));
}
