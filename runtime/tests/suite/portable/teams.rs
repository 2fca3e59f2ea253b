use lamellae::{Darc, Error, SharedRegion, Sum, Team};

use crate::harness::{job, ring};

/// Checks `team` against the world numbers that it should have, in order.
fn check(team: Option<&Team>, members: &[usize], me: usize) -> anyhow::Result<()> {
    assert_eq!(team.map(Team::my_pe), members.iter().position(|&pe| pe == me));
    let Some(team) = team else { return Ok(()) };
    assert_eq!(team.all_gather(me)?, members);
    for pe in 0..=team.world().num_pes() {
        assert_eq!(team.translate(pe, team.world()), members.get(pe).copied());
        assert_eq!(team.world().translate(pe, team), members.iter().position(|&member| member == pe));
    }
    Ok(())
}

#[test]
fn nested_random_splits_match_a_plain_list() {
    job(|world| {
        let me = world.my_pe();
        for seed in 0..12 {
            let (mut team, mut list) = (Team::clone(world), Vec::from_iter(0..world.num_pes()));
            for depth in 0..3 {
                let (mut random, rank, size) = (fastrand::Rng::with_seed(seed * 3 + depth), team.my_pe(), list.len());
                let (next, ranks): (_, Vec<usize>) = match random.u8(..3) {
                    0 => {
                        let (start, stride) = (random.usize(..size), [-2, -1, 1, 3][random.usize(..4)]);
                        let ranks: Vec<_> = (0..)
                            .map_while(|index| start.checked_add_signed(index * stride).filter(|&rank| rank < size))
                            .collect();
                        (team.split_strided(start, stride, ranks.len())?, ranks)
                    }
                    1 => {
                        let columns = random.usize(1..=size + 1);
                        let (row, column) = team.split_2d_async(columns).wait()?;
                        check(
                            Some(&column),
                            &Vec::from_iter(list.iter().copied().skip(rank % columns).step_by(columns)),
                            me,
                        )?;
                        (Some(row), (0..size).filter(|other| other / columns == rank / columns).collect())
                    }
                    _ => {
                        let wishes: Vec<_> = (0..size)
                            .map(|_| (random.usize(..5).checked_sub(1).map(|n| n % 2), random.i64(-1..2)))
                            .collect();
                        let mut ranks: Vec<_> = (0..size)
                            .filter(|&other| wishes[rank].0.is_some() && wishes[other].0 == wishes[rank].0)
                            .collect();
                        ranks.sort_by_key(|&other| wishes[other].1);
                        (team.split(wishes[rank].0, wishes[rank].1)?, ranks)
                    }
                };
                list = ranks.into_iter().map(|rank| list[rank]).collect();
                check(next.as_ref(), &list, me)?;
                let Some(next) = next else { break };
                team = next;
            }
        }
        Ok(())
    });
}

#[test]
fn the_teams_of_the_hosts_partition_the_world() {
    job(|world| {
        let host = world.split_by_host()?;
        let firsts = world.all_gather(host.translate(0, world).unwrap())?;
        check(
            Some(&host),
            &Vec::from_iter((0..world.num_pes()).filter(|&pe| firsts[pe] == firsts[world.my_pe()])),
            world.my_pe(),
        )?;
        let hosts = std::env::var("TEST_HOSTS").map_or(1, |hosts| hosts.split(' ').count());
        let expected = world.my_pe() % if std::env::var_os("TEST_TWO_HOSTS").is_some() { 2 } else { hosts };
        assert!(world.backend() == "sim" || firsts[world.my_pe()] == expected);
        Ok(())
    });
}

message!(Visit(team: Team, region: SharedRegion<usize>, name: Darc<usize>) -> [usize; 3] = |_| {
    [team.my_pe(), region.local().get_value(0).unwrap(), *name]
});

/// The two halves make different calls, and different numbers of them.
#[test]
fn disjoint_teams_work_at_the_same_time() {
    job(|world| {
        let half = world.my_pe() % 2;
        let team = world.split(Some(half), -(world.my_pe() as i64))?.unwrap();
        let (me, next, _) = ring(&team);
        let (region, name) = (team.region::<usize>(1 + 200_000 * half)?, team.darc(world.my_pe())?);
        for round in 1..5 + 3 * half {
            region.at(next).put_value(0, round + me)?;
            team.barrier()?;
            let found = team.call(next, Visit(team.clone(), region.clone(), name.clone()))?;
            assert_eq!(found, [next, round + me, team.translate(next, world).unwrap()]);
            assert_eq!(team.all_reduce(vec![1; 1 + 999 * half], Sum)?[0], team.num_pes());
        }
        assert_error!(region.at(team.num_pes()).get_value(0), Error::InvalidPe { .. });
        if world.num_pes() > 1 {
            assert_error!(world.send(1 - half, Visit(team, region, name)), Error::Encode(_), "is not in");
        }
        Ok(())
    });
}

#[test]
fn a_split_that_names_no_team_is_refused() {
    job(|world| {
        let pes = world.num_pes();
        for (start, stride, size) in
            [(0, 1, 0), (pes, 1, 1), (0, 1, pes + 1), (0, -1, 2), (0, 0, 2), (0, isize::MAX, usize::MAX)]
        {
            assert_error!(world.split_strided(start, stride, size), Error::InvalidArgument(_));
        }
        assert_error!(world.split_2d(0), Error::InvalidArgument(_));
        Ok(())
    });
}
