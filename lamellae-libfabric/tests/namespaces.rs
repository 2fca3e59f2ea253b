//! Two hosts made of network namespaces and joined by a veth pair. Nothing else can be reached from them.

mod common;

use std::process::Command;
use std::time::Duration;

use lamellae_core::{Blocking, Bootstrap, CommInfo, Error, Lane, conformance};
use lamellae_libfabric::{Libfabric, Options};

fn ip(arguments: &str) {
    assert!(Command::new("ip").args(arguments.split(' ')).status().unwrap().success(), "ip {arguments}");
}

/// Moves the calling thread to a host of its own, which also has a container bridge.
fn become_host(bootstrap: &dyn Bootstrap) {
    let (me, name) = (bootstrap.rank(), format!("host{}", bootstrap.rank()));
    // SAFETY: these calls affect this thread only, and `name` is valid for its length.
    let thread = unsafe {
        assert_eq!(libc::unshare(libc::CLONE_NEWNET | libc::CLONE_NEWUTS), 0, "no privilege to make namespaces");
        assert_eq!(libc::sethostname(name.as_ptr().cast(), name.len()), 0);
        libc::gettid()
    };
    ip("link add docker0 type veth peer name container");
    let threads = bootstrap.all_gather(thread.to_string().as_bytes(), &mut || ()).unwrap();
    if me == 0 {
        ip(&format!("link add wire type veth peer name wire netns {}", String::from_utf8_lossy(&threads[1])));
    }
    bootstrap.all_gather(&[], &mut || ()).unwrap();
    ip(&format!("address add 172.17.0.{}/16 dev docker0", me + 1));
    ip(&format!("address add 10.77.0.{}/24 dev wire", me + 1));
    ["lo", "container", "docker0", "wire"].iter().for_each(|link| ip(&format!("link set {link} up")));
    bootstrap.all_gather(&[], &mut || ()).unwrap();
    // libfabric lists an interface only once the kernel has marked it as running, which takes up to a second.
    while !lamellae_libfabric::providers().unwrap().iter().any(|provider| provider.domain == "wire") {
        std::thread::sleep(Duration::from_millis(50));
    }
}

#[test]
#[ignore = "needs root and the `ip` command"]
fn two_hosts_use_the_link_between_them_and_notice_when_it_is_cut() {
    common::job(2, |bootstrap| {
        become_host(bootstrap);
        assert!(Libfabric::open(bootstrap, &common::options("shm")).is_err());
        for mut options in [common::options("tcp"), Options::default(), common::without_atomics()] {
            options.link_timeout = Some(Duration::from_secs(10));
            let fabric = Libfabric::open(bootstrap, &options).unwrap();
            assert_eq!((fabric.hosts().num_hosts(), fabric.provider().domain.as_str()), (2, "wire"));
            conformance::run(&fabric).unwrap();
        }
        let mut options = Options::default();
        options.link_timeout = Some(Duration::from_secs(1));
        let fabric = Libfabric::open(bootstrap, &options).unwrap();
        ip("link set wire down");
        let error = Blocking::new(&fabric).unwrap().receive(Lane::Control).unwrap_err();
        assert!(matches!(error, Error::PeerFailed { pe, .. } if pe != fabric.my_pe()), "{error}");
    });
}
