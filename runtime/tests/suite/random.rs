//! `model` writes a program from a seed, with every result that it must have; this runs it on the simulated fabric,
//! and on real processes.
//!
//! `TEST_SEEDS=START..END` picks the seeds.

mod model;

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use lamellae::{Builder, Darc, Mutex, OneSidedRegion, Part, Pending, Result, SharedRegion, Sum, Team, World};
use lamellae_core::sim::{self, Atomics, Options};
use model::{Access, Collective, Id, Kind, Step, contribution};
use serde::{Deserialize, Serialize};

use crate::harness::job_with;

/// A `Darc`'s value. Its share of the `Arc` shows whether it has been dropped.
struct Counter(AtomicU64, #[expect(dead_code)] Arc<()>);

#[derive(Clone, Serialize, Deserialize)]
enum Object {
    Shared(SharedRegion<u64>),
    OneSided(OneSidedRegion<u64>),
    Darc(Darc<Counter>, Team),
}

impl Object {
    /// The memory on world PE `pe`.
    fn part(&self, world: &World, pe: usize) -> Part<'_, u64> {
        match self {
            Self::Shared(region) => region.at(world.translate(pe, region.team()).unwrap()),
            Self::OneSided(region) => region.part(),
            Self::Darc(..) => unreachable!("only messages reach a `Darc`"),
        }
    }
}

/// Where handles that have arrived wait for the next quiesce.
type Inbox = Darc<Mutex<Vec<(Id, Object)>>>;

// Carries a handle along a route. The last PE adds to a word through it, and may keep it. Its answer is its number.
message!(Visit(object: Object, route: Vec<usize>, word: (usize, usize), amount: u64, keep: Option<(Id, Inbox)>, call: bool) -> usize = |world| {
    if let Some((&next, rest)) = route.split_first() {
        let onward = Visit(object, rest.to_vec(), word, amount, keep, call);
        return if call { world.call_async(next, onward).await } else { world.send(next, onward).map(|()| next) }.unwrap();
    }
    match &object {
        Object::Darc(counter, _) => drop(counter.0.fetch_add(amount, Relaxed)),
        region => region.part(world, word.0).add(word.1, amount).unwrap(),
    }
    keep.into_iter().for_each(|(id, inbox)| inbox.lock().push((id, object.clone())));
    world.my_pe()
});

struct Pe<'w> {
    world: &'w World,
    teams: BTreeMap<Id, Team>,
    objects: BTreeMap<Id, Object>,
    inbox: Inbox,
    counters: Arc<()>,
    /// Results that are checked at the next quiesce.
    later: Vec<Box<dyn FnOnce() -> Result<()>>>,
}

impl Pe<'_> {
    fn expect<T: PartialEq + std::fmt::Debug + 'static>(
        &mut self,
        pending: Pending<T>,
        expected: T,
        now: bool,
    ) -> Result<()> {
        let check = move || pending.wait().map(|found| assert_eq!(found, expected));
        if now {
            return check();
        }
        self.later.push(Box::new(check));
        Ok(())
    }

    fn take(&mut self, step: &Step) -> Result<()> {
        let (world, me) = (self.world, self.world.my_pe());
        match *step {
            Step::Split { parent, ref wishes, ref teams } if self.teams.contains_key(&parent) => {
                let (colour, key) = wishes[&me];
                let team = self.teams[&parent].split(colour, key)?;
                assert_eq!(team.is_some(), colour.is_some());
                if let Some((team, (id, members))) = team.zip(colour.map(|colour| &teams[&colour])) {
                    assert!(
                        (0..team.num_pes()).map(|pe| team.translate(pe, world).unwrap()).eq(members.iter().copied())
                    );
                    self.teams.insert(*id, team);
                }
            }
            Step::DropTeam(team) => drop(self.teams.remove(&team)),
            Step::Make { id, kind: Kind::OneSided, maker, len } if maker == me => {
                self.objects.insert(id, Object::OneSided(world.one_sided_region(len)?));
            }
            Step::Make { id, kind, maker, len } if kind != Kind::OneSided && self.teams.contains_key(&maker) => {
                let (team, counter) = (&self.teams[&maker], Counter(AtomicU64::new(0), self.counters.clone()));
                let object = match kind {
                    Kind::Shared => Object::Shared(team.region(len)?),
                    _ => Object::Darc(team.darc(counter)?, team.clone()),
                };
                self.objects.insert(id, object);
            }
            Step::Drop { pe, id } if pe == me => drop(self.objects.remove(&id)),
            Step::Access { pe, id, target, index, ref access } if pe == me => {
                self.access(&self.objects[&id].clone(), target, index, access)?;
            }
            Step::Visit { pe, id, ref route, word, amount, keep, call } if pe == me => {
                let keep = keep.then(|| (id, self.inbox.clone()));
                let visit = Visit(self.objects[&id].clone(), route[1..].to_vec(), word, amount, keep, call);
                match call {
                    true => self.expect(world.call_async(route[0], visit), route[route.len() - 1], amount % 2 == 0)?,
                    false => world.send(route[0], visit)?,
                }
            }
            Step::Collective { team, kind, len, ref expected, now } if self.teams.contains_key(&team) => {
                let (team, data) = (&self.teams[&team], contribution(me, len));
                let pending = match kind {
                    Collective::AllReduce => team.all_reduce_async(data, Sum),
                    Collective::Scan => team.scan_async(data, Sum),
                    Collective::Broadcast(root) => team.broadcast_async(root, data),
                    Collective::AllGather => team.all_gather_async(data),
                    Collective::AllToAll => team.all_to_all_async(data),
                };
                self.expect(pending, expected[team.my_pe()].clone(), now)?;
            }
            Step::Barrier => world.barrier()?,
            Step::Quiesce { ref words, ref one_sided, symmetric, ref counters } => {
                std::mem::take(&mut self.later).into_iter().try_for_each(|check| check())?;
                world.quiesce()?;
                self.objects.extend(std::mem::take(&mut *self.inbox.lock()));
                assert_eq!(Arc::strong_count(&self.counters) - 1, counters[me], "values of `Darc`s");
                assert_eq!(world.one_sided_heap()?.bytes_in_use(), one_sided[me], "the one-sided heap");
                for (id, object) in &self.objects {
                    for (&pe, expected) in &words[id] {
                        match object {
                            Object::Darc(counter, _) => assert!(pe != me || [counter.0.load(Relaxed)] == expected[..]),
                            region => assert!(region.part(world, pe).to_vec()? == *expected, "object {id} on PE {pe}"),
                        }
                    }
                }
                // This also keeps the next steps from starting while a PE is still looking.
                assert_eq!(world.symmetric_heap()?.bytes_in_use(), symmetric, "the world's symmetric heap");
            }
            _ => {}
        }
        Ok(())
    }

    fn access(&mut self, object: &Object, target: usize, index: usize, access: &Access) -> Result<()> {
        let (world, part) = (self.world, object.part(self.world, target));
        match *access {
            Access::Fence => world.fence(),
            Access::Quiet => world.quiet(),
            Access::Put(ref words) => part.put(index, words),
            Access::Get(ref words) => self.expect(part.get_async(index, words.len()), words.clone(), true),
            Access::Add(amount) => part.add(index, amount),
            Access::Swap { old, new } => part.swap(index, new).map(|found| assert_eq!(found, old)),
            Access::FetchMax { old, operand } => self.expect(part.fetch_max_async(index, operand), old, true),
            Access::CompareExchange { old, expected, new } => {
                part.compare_exchange(index, expected, new).map(|found| assert_eq!(found, old))
            }
        }
    }
}

fn run(world: &World, steps: &[Step]) -> Result<()> {
    let (teams, inbox) = ([(0, Team::clone(world))].into(), world.darc(Mutex::default())?);
    let mut pe = Pe { world, teams, objects: BTreeMap::new(), inbox, counters: Arc::default(), later: Vec::new() };
    steps.iter().try_for_each(|step| pe.take(step))
}

fn simulate(seed: u64) {
    let (mut random, mut options) = (fastrand::Rng::with_seed(seed), Options::new(seed));
    let (pes, heap) = (random.usize(1..=8), 4096 << random.u8(..6));
    (options.hosts, options.atomics) =
        (random.usize(1..=pes), [Atomics::None, Atomics::Few, Atomics::All][random.usize(..3)]);
    let steps = model::program(&mut random, pes);
    // Half of the programs are routed, and all of them if the variable says so.
    let builder = if seed % 4 < 2 { Builder::new() } else { Builder::new().routing(true) };
    sim::run(pes, &options, |transport| {
        let (before, builder) = (Arc::strong_count(&transport), builder.clone().heap_size(heap));
        builder.run_on(transport.clone(), |world| run(world, &steps)).unwrap();
        // The runtime and each of its pools hold the transport.
        assert_eq!(Arc::strong_count(&transport), before, "something outlives the job");
    });
}

fn for_each_seed(default: Range<u64>, test: impl Fn(u64)) {
    let seeds = std::env::var("TEST_SEEDS").map_or(default, |seeds| {
        let (start, end) = seeds.split_once("..").expect("TEST_SEEDS is START..END");
        start.parse().unwrap()..end.parse().unwrap()
    });
    for seed in seeds {
        let passed = catch_unwind(AssertUnwindSafe(|| test(seed))).is_ok();
        assert!(passed, "seed {seed} fails; repeat it with TEST_SEEDS={seed}..{}", seed + 1);
    }
}

#[test]
fn programs_agree_with_the_model_and_free_everything() {
    for_each_seed(0..200, simulate);
}

#[test]
fn programs_of_real_processes_agree_with_the_model() {
    job_with(Builder::new().heap_size(16 << 10), |world| {
        for_each_seed(0..10, |seed| {
            run(world, &model::program(&mut fastrand::Rng::with_seed(seed), world.num_pes())).unwrap();
            // The next program expects empty heaps.
            world.quiesce().unwrap();
        });
        Ok(())
    });
}
