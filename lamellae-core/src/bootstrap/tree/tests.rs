use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::connect::Contact;
use super::*;
use crate::bootstrap::Threads;

/// A launcher for threads. What a PE puts is hidden from the others until the fence, as it is under Slurm.
struct Store {
    threads: Threads,
    unfenced: Mutex<Option<(String, Vec<u8>)>>,
    values: Mutex<HashMap<(Pe, String), Vec<u8>>>,
    requests: AtomicUsize,
}

impl Bootstrap for Store {
    fn rank(&self) -> Pe {
        self.threads.rank()
    }

    fn size(&self) -> usize {
        self.threads.size()
    }

    fn all_gather(&self, _: &[u8], _: &mut dyn FnMut()) -> Result<Vec<Vec<u8>>> {
        panic!("the tree made an all-gather through the launcher")
    }

    fn abort(&self, status: u8, message: &str) {
        self.threads.abort(status, message);
    }
}

impl Launcher for Store {
    fn put(&self, key: &str, value: &[u8]) -> Result<()> {
        self.requests.fetch_add(1, Relaxed);
        assert!(self.unfenced.lock().replace((key.into(), value.into())).is_none());
        Ok(())
    }

    fn fence(&self, _: Option<&mut dyn FnMut()>) -> Result<()> {
        self.requests.fetch_add(1, Relaxed);
        let (key, value) = self.unfenced.lock().take().unwrap_or_default();
        let keys = self.threads.all_gather(key.as_bytes(), &mut || ())?.into_iter().flat_map(String::from_utf8);
        self.values.lock().extend(keys.enumerate().zip(self.threads.all_gather(&value, &mut || ())?));
        Ok(())
    }

    fn get(&self, pe: Pe, key: &str) -> Result<Vec<u8>> {
        self.requests.fetch_add(1, Relaxed);
        Ok(self.values.lock()[&(pe, key.into())].clone())
    }
}

/// Runs `program` on each PE of a tree, and returns the most requests that one made.
fn job(pes: usize, program: fn(Tree<'_>)) -> usize {
    let (sender, counts) = std::sync::mpsc::channel();
    for threads in Threads::group(pes) {
        let (sender, (unfenced, values, requests)) = (sender.clone(), Default::default());
        std::thread::spawn(move || {
            let store = Store { threads, unfenced, values, requests };
            program(Tree::open(&store, &[], Duration::MAX).unwrap());
            sender.send(store.requests.load(Relaxed))
        });
    }
    drop(sender);
    (0..pes).map(|_| counts.recv_timeout(Duration::from_secs(60)).unwrap()).max().unwrap()
}

#[test]
fn every_pe_is_its_childrens_parent_and_the_tree_is_shallow() {
    for pes in (1..70).chain([1000]) {
        let mut children: Vec<_> = (0..pes).flat_map(|pe| relatives(pe, pes).1).collect();
        children.sort_unstable();
        assert!(children.into_iter().eq(1..pes));
        for pe in 0..pes {
            assert!(relatives(pe, pes).1.iter().all(|&child| relatives(child, pes).0 == Some(pe)));
            let depth = std::iter::successors(relatives(pe, pes).0, |&pe| relatives(pe, pes).0).count();
            assert!(depth <= pes.ilog2() as usize);
        }
    }
}

#[test]
fn blocks_of_any_length_arrive_in_order_for_a_fixed_number_of_requests() {
    for pes in [1, 2, 3, 5, 8, 33] {
        let requests = job(pes, |tree| {
            // The last is more than a socket holds.
            for len in [0, 1, 300_000] {
                let block = |pe: Pe| vec![pe as u8; if pe < 3 { len * pe } else { len.min(pe) }];
                assert!(tree.all_gather(&block(tree.rank()), &mut || ()) == Ok((0..tree.size()).map(block).collect()));
            }
        });
        assert!(requests <= 9, "{requests} requests at {pes} PEs");
    }
}

#[test]
fn a_pe_that_leaves_is_blamed_by_all_and_for_good() {
    job(9, |tree| {
        tree.all_gather(&[], &mut || ()).unwrap();
        for _ in (0..2).filter(|_| tree.rank() != 5) {
            let outcome = tree.all_gather(&[1], &mut || ());
            assert!(matches!(outcome, Err(Error::PeerFailed { pe: 5, .. })), "{outcome:?}");
        }
    });
}

#[test]
fn a_pe_serves_its_transport_while_it_waits_for_data_or_for_room() {
    static CALLS: [AtomicUsize; 3] = [const { AtomicUsize::new(0) }; 3];
    job(3, |tree| {
        // PE 0 reads from PE 1 first, so PE 2 cannot get rid of its block until PE 1 has come.
        while tree.rank() == 1 && [0, 2].iter().any(|&pe| CALLS[pe].load(Relaxed) < 5) {
            std::thread::sleep(Duration::from_millis(1));
        }
        let mut idle = || _ = CALLS[tree.rank()].fetch_add(1, Relaxed);
        assert_eq!(tree.all_gather(&vec![0; tree.rank() << 20], &mut idle).unwrap()[2].len(), 2 << 20);
    });
}

#[test]
fn a_shared_network_is_tried_first_and_an_address_of_ones_own_never() {
    let contact = Contact::decode(b"1 2 10.9.9.1:5 9 10.1.0.1:6 1 [fd00::1]:7 7").unwrap();
    let routes = contact.routes(&crate::interface::decode(b"private 10.9.9.1 9\neth0 10.2.0.2 2\nib0 fd00::2 7"));
    assert_eq!(routes, ["[fd00::1]:7", "10.1.0.1:6"].map(|address| address.parse().unwrap()));
}

#[test]
fn damaged_cards_and_blocks_are_refused() {
    assert_eq!(
        ["", "1", "1 2 10.0.0.1:5", "1 2 3 4"].map(|contact| Contact::decode(contact.as_bytes())),
        [const { None }; 4]
    );
    let block = |len: usize, bytes: &[u8]| [&len.to_le_bytes(), bytes].concat();
    assert_eq!(split(&block(1, b"a"), 1), Ok(vec![b"a".to_vec()]));
    for (blocks, pes) in [(block(1, b"a"), 2), (block(1, b"ab"), 1), (block(usize::MAX, b"a"), 1)] {
        assert!(matches!(split(&blocks, pes), Err(Error::Corrupt(_))));
    }
}
