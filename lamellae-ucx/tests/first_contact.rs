//! A PE's first message to one whose socket to it is full.

#[expect(dead_code)]
mod common;

use common::{TCP, job, options};
use lamellae_core::{Blocking, Bootstrap, CommProgress, CommShutdown, Lane};
use lamellae_ucx::Ucx;

/// PE 0 has been connected to PE 1 since the start. It hears that PE 1 wants to use that connection too after `early` of
/// its own messages, of which one is the first that does not fit in the socket.
#[test]
fn a_first_message_arrives_against_a_flood() {
    const FLOOD: usize = 8;
    for early in 1..FLOOD {
        job(3, move |bootstrap| {
            let mut options = options(TCP);
            options.settings.extend(["TCP_SNDBUF", "TCP_RCVBUF"].map(|name| (name.into(), "32K".into())));
            let ucx = Ucx::open(bootstrap, &options).unwrap();
            let (me, link) = (bootstrap.rank(), Blocking::new(&ucx).unwrap());
            let (meet, poll) = (|| bootstrap.all_gather(&[], &mut || ()).unwrap(), || ucx.poll().unwrap());
            for _ in 0..20 {
                let _ = (poll(), meet());
            }
            if me == 1 {
                link.send(0, Lane::Control, b"against").unwrap();
            }
            meet();
            for number in (0..FLOOD).filter(|_| me == 0) {
                (number == early).then(poll);
                link.send(1, Lane::Bulk, &[7; 30_000]).unwrap();
            }
            meet();
            match me {
                0 => assert_eq!(link.receive(Lane::Control).unwrap(), (1, b"against".into())),
                1 => (0..FLOOD).for_each(|_| assert_eq!(link.receive(Lane::Bulk).unwrap(), (0, vec![7; 30_000]))),
                _ => {}
            }
            drop(link);
            ucx.shutdown().unwrap();
        });
    }
}
