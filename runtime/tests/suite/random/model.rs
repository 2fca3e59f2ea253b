//! Writes a random program, and works out its results as if one thread took the steps in order.
//!
//! The PEs really run at once, so a step is kept only if no order could change a result. Between two synchronisations a
//! word is used by one PE alone, or only read, or only added to.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

/// Names a team or an object. The world is 0.
pub type Id = usize;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Shared,
    OneSided,
    Darc,
}

pub enum Access {
    Fence,
    Quiet,
    Put(Vec<u64>),
    Get(Vec<u64>),
    Add(u64),
    Swap { old: u64, new: u64 },
    FetchMax { old: u64, operand: u64 },
    CompareExchange { old: u64, expected: u64, new: u64 },
}

#[derive(Clone, Copy)]
pub enum Collective {
    AllReduce,
    Scan,
    Broadcast(usize),
    AllGather,
    AllToAll,
}

/// An object's contents on each PE that has a part.
type Words = BTreeMap<usize, Vec<u64>>;

/// Every PE goes through all steps, and takes those that concern it. PE numbers are the world's.
pub enum Step {
    /// Each member's colour and key, and each colour's team.
    Split {
        parent: Id,
        wishes: BTreeMap<usize, (Option<usize>, i64)>,
        teams: BTreeMap<usize, (Id, Vec<usize>)>,
    },
    DropTeam(Id),
    /// `maker` is a team or, for a one-sided region, a PE.
    Make {
        id: Id,
        kind: Kind,
        maker: usize,
        len: usize,
    },
    Drop {
        pe: usize,
        id: Id,
    },
    Access {
        pe: usize,
        id: Id,
        target: usize,
        index: usize,
        access: Access,
    },
    /// `word` is a PE and an index.
    Visit {
        pe: usize,
        id: Id,
        route: Vec<usize>,
        word: (usize, usize),
        amount: u64,
        keep: bool,
        call: bool,
    },
    /// The result for each rank.
    Collective {
        team: Id,
        kind: Collective,
        len: usize,
        expected: Vec<Vec<u64>>,
        now: bool,
    },
    Barrier,
    /// What must be alive afterwards: contents, bytes in the heaps, and values of `Darc`s.
    Quiesce {
        words: BTreeMap<Id, Words>,
        one_sided: Vec<usize>,
        symmetric: usize,
        counters: Vec<usize>,
    },
}

/// What `pe` gives to a collective.
pub fn contribution(pe: usize, len: usize) -> Vec<u64> {
    crate::harness::pattern(pe + len, len)
}

/// How a word has been used since the last synchronisation.
#[derive(Clone, Copy, PartialEq)]
enum Use {
    Read,
    /// By this PE alone.
    Own(usize),
    /// By anybody, handlers too, so only a quiesce ends this.
    Added,
}

struct Object {
    kind: Kind,
    maker: usize,
    /// The PEs that may hold it, those that do, and those that will after the next quiesce.
    allowed: Vec<usize>,
    holders: BTreeSet<usize>,
    heirs: BTreeSet<usize>,
    words: Words,
    uses: BTreeMap<(usize, usize), Use>,
}

impl Object {
    /// Takes words for a use, unless that would race. Says whether one of them was in that use already.
    fn claim(&mut self, pe: usize, indices: std::ops::Range<usize>, wanted: Use) -> Option<bool> {
        let earlier: Vec<_> = indices.clone().filter_map(|index| self.uses.get(&(pe, index)).copied()).collect();
        earlier.iter().all(|&earlier| earlier == wanted).then(|| {
            self.uses.extend(indices.map(|index| ((pe, index), wanted)));
            !earlier.is_empty()
        })
    }
}

struct Model<'r> {
    random: &'r mut Rng,
    pes: usize,
    last: Id,
    teams: BTreeMap<Id, Vec<usize>>,
    objects: BTreeMap<Id, Object>,
    steps: Vec<Step>,
}

pub fn program(random: &mut Rng, pes: usize) -> Vec<Step> {
    let teams = [(0, (0..pes).collect())].into();
    let mut model = Model { random, pes, last: 0, teams, objects: BTreeMap::new(), steps: Vec::new() };
    for _ in 0..120 {
        // A step that has nothing to work on, or would race, is left out.
        let _ = match model.random.u8(..100) {
            0..3 => model.split(),
            3..4 => model.drop_team(),
            4..12 => model.make(),
            12..26 => model.drop_handle(),
            26..66 => model.access(),
            66..88 => model.visit(),
            88..94 => model.collective(),
            94..97 => model.barrier(),
            _ => model.quiesce(),
        };
    }
    model.quiesce();
    while model.drop_handle().is_some() || model.objects.values().any(|object| !object.holders.is_empty()) {}
    model.quiesce();
    assert!(model.objects.is_empty());
    model.steps
}

impl Model<'_> {
    fn add(&mut self, step: Step) -> Option<()> {
        self.steps.push(step);
        Some(())
    }

    fn fresh_id(&mut self) -> Id {
        self.last += 1;
        self.last
    }

    /// Mostly short, and now and then over the limits of one message and of a collective's first step.
    fn length(&mut self) -> usize {
        if self.random.u8(..8) == 0 { self.random.usize(100..700) } else { self.random.usize(1..12) }
    }

    fn team(&mut self) -> Option<(Id, Vec<usize>)> {
        self.random.choice(&self.teams).map(|(&id, members)| (id, members.clone()))
    }

    /// An object, and a PE that holds it.
    fn holding(&mut self) -> Option<(Id, usize)> {
        let (&id, object) = self.random.choice(&self.objects)?;
        Some((id, *self.random.choice(&object.holders)?))
    }

    fn split(&mut self) -> Option<()> {
        let (parent, members) = self.team()?;
        let mut wish = || (self.random.usize(..5).checked_sub(1).map(|colour| colour % 2), self.random.i64(-2..2));
        let (wishes, mut teams) = (BTreeMap::from_iter(members.iter().map(|&pe| (pe, wish()))), BTreeMap::new());
        for colour in BTreeSet::from_iter(wishes.values().filter_map(|wish| wish.0)) {
            let mut team: Vec<_> = members.iter().copied().filter(|pe| wishes[pe].0 == Some(colour)).collect();
            team.sort_by_key(|pe| wishes[pe].1);
            let id = self.fresh_id();
            self.teams.insert(id, team.clone());
            teams.insert(colour, (id, team));
        }
        self.add(Step::Split { parent, wishes, teams })
    }

    fn drop_team(&mut self) -> Option<()> {
        let (id, _) = self.team().filter(|team| team.0 != 0)?;
        self.teams.remove(&id);
        self.add(Step::DropTeam(id))
    }

    fn make(&mut self) -> Option<()> {
        let (id, kind) = (self.fresh_id(), self.random.choice([Kind::Shared, Kind::OneSided, Kind::Darc])?);
        let (len, owner) = (if kind == Kind::Darc { 1 } else { self.length() }, self.random.usize(..self.pes));
        let (maker, parts) = if kind == Kind::OneSided { (owner, vec![owner]) } else { self.team()? };
        let allowed = if kind == Kind::OneSided { (0..self.pes).collect() } else { parts.clone() };
        let (words, holders) = (parts.iter().map(|&pe| (pe, vec![0; len])).collect(), parts.into_iter().collect());
        let (heirs, uses) = Default::default();
        self.objects.insert(id, Object { kind, maker, allowed, holders, heirs, words, uses });
        self.add(Step::Make { id, kind, maker, len })
    }

    fn drop_handle(&mut self) -> Option<()> {
        let (id, pe) = self.holding()?;
        self.objects.get_mut(&id)?.holders.remove(&pe);
        self.add(Step::Drop { pe, id })
    }

    fn access(&mut self) -> Option<()> {
        let ((id, pe), how, value) = (self.holding()?, self.random.u8(..8), self.random.u64(..));
        let object = self.objects.get_mut(&id).filter(|object| object.kind != Kind::Darc)?;
        let (target, size) = self.random.choice(&object.words).map(|(&pe, words)| (pe, words.len()))?;
        let index = self.random.usize(..size);
        let range = index..if how < 4 { self.random.usize(index + 1..=size) } else { index + 1 };
        let wanted =
            [(3, Use::Read), (4, Use::Added)].iter().find(|way| way.0 == how).map_or(Use::Own(pe), |way| way.1);
        let follows = object.claim(target, range.clone(), wanted)? && wanted == Use::Own(pe);
        let words = &mut object.words.get_mut(&target)?[range];
        let old = words[0];
        let (access, first) = match how {
            0 | 1 => {
                words.iter_mut().for_each(|word| *word = self.random.u64(..));
                (Access::Put(words.to_vec()), words[0])
            }
            2 | 3 => (Access::Get(words.to_vec()), old),
            4 => (Access::Add(value), old.wrapping_add(value)),
            5 => (Access::Swap { old, new: value }, value),
            6 => (Access::FetchMax { old, operand: value }, old.max(value)),
            _ if value % 2 == 0 => (Access::CompareExchange { old, expected: old, new: value }, value),
            _ => (Access::CompareExchange { old, expected: !old, new: value }, old),
        };
        words[0] = first;
        // A fence is enough between two writes.
        let order = follows.then_some(if how < 2 { Access::Fence } else { Access::Quiet });
        self.steps.extend(order.into_iter().chain([access]).map(|access| Step::Access {
            pe,
            id,
            target,
            index,
            access,
        }));
        Some(())
    }

    fn visit(&mut self) -> Option<()> {
        let ((id, pe), amount) = (self.holding()?, self.random.u64(..));
        let (object, hops) = (self.objects.get_mut(&id)?, self.random.usize(1..4));
        let route: Vec<_> = (0..hops).filter_map(|_| self.random.choice(&object.allowed).copied()).collect();
        let (keep, call, last) = (self.random.bool(), self.random.bool(), route[hops - 1]);
        let target = if object.kind == Kind::Darc { last } else { *self.random.choice(object.words.keys())? };
        let index = self.random.usize(..object.words[&target].len());
        object.claim(target, index..index + 1, Use::Added)?;
        let word = &mut object.words.get_mut(&target)?[index];
        *word = word.wrapping_add(amount);
        object.heirs.extend(keep.then_some(last));
        self.add(Step::Visit { pe, id, route, word: (target, index), amount, keep, call })
    }

    fn collective(&mut self) -> Option<()> {
        use Collective::*;
        let ((team, members), block, now) = (self.team()?, self.length(), self.random.bool());
        let root = self.random.usize(..members.len());
        let kind = self.random.choice([AllReduce, Scan, Broadcast(root), AllGather, AllToAll])?;
        let len = if matches!(kind, AllToAll) { block * members.len() } else { block };
        let all: Vec<_> = members.iter().map(|&pe| contribution(pe, len)).collect();
        let sum = |some: &[Vec<u64>]| (0..len).map(|at| some.iter().map(|data| data[at]).sum()).collect();
        let result = |rank: usize| match kind {
            AllReduce => sum(&all),
            Scan => sum(&all[..=rank]),
            Broadcast(root) => all[root].clone(),
            AllGather => all.concat(),
            AllToAll => all.iter().flat_map(|data| &data[rank * block..][..block]).copied().collect(),
        };
        self.add(Step::Collective { team, kind, len, expected: (0..members.len()).map(result).collect(), now })
    }

    fn barrier(&mut self) -> Option<()> {
        self.objects.values_mut().for_each(|object| object.uses.retain(|_, earlier| *earlier == Use::Added));
        self.add(Step::Barrier)
    }

    fn quiesce(&mut self) -> Option<()> {
        let (mut one_sided, mut symmetric, mut counters) = (vec![0; self.pes], 0, vec![0; self.pes]);
        self.objects.retain(|_, object| {
            object.uses.clear();
            object.holders.append(&mut object.heirs);
            !object.holders.is_empty()
        });
        for Object { kind, maker, words, .. } in self.objects.values() {
            let bytes = (8 * words.values().next()?.len()).next_multiple_of(64);
            match kind {
                Kind::OneSided => one_sided[*maker] += bytes,
                Kind::Shared => symmetric += if *maker == 0 { bytes } else { 0 },
                Kind::Darc => words.keys().for_each(|&pe| counters[pe] += 1),
            }
        }
        let words = self.objects.iter().map(|(&id, object)| (id, object.words.clone())).collect();
        self.add(Step::Quiesce { words, one_sided, symmetric, counters })
    }
}
