//! `lamellae-run --check`: a job that says what each host uses, checks what arrives, and times the links.

mod cards;
mod soak;
mod speed;

use std::collections::BTreeSet;
use std::io::Write;
use std::time::Duration;

use lamellae::{Builder, World};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Runs the check as one PE of a launcher's job, or else starts `pes` on this host.
pub fn run(pes: Option<usize>, soak: Duration) -> std::result::Result<(), String> {
    let is_sized = ["PMI_FD", "PMIX_RANK", "LAMELLAE_PES"].iter().any(|name| std::env::var_os(name).is_some());
    let builder = pes.or((!is_sized).then_some(2)).map_or_else(Builder::new, |pes| Builder::new().pes(pes));
    builder.run(|world| check(world, soak)).map_err(|error| error.to_string())
}

/// Each part is printed as soon as it is known, so that a job that fails has said what it was using.
fn check(world: &World, soak: Duration) -> Result<()> {
    let say = |text: String| if world.my_pe() == 0 { writeln!(std::io::stdout(), "{text}") } else { Ok(()) };
    let (me, host) = (world.my_pe(), world.split_by_host()?);
    let is_leader = host.my_pe() == 0;
    let leaders: Vec<_> = world.all_gather_value(is_leader.then_some(me))?.into_iter().flatten().collect();
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();

    let providers = BTreeSet::from_iter(host.all_gather_value(lamellae::provider_in_use())?);
    let row = vec![name.clone(), host.num_pes().to_string(), Vec::from_iter(providers).join("; ")];
    say(format!("{} PE(s) on {} host(s)\n", world.num_pes(), leaders.len()))?;
    say(table(world, &["Host", "PEs", "Provider and card"], is_leader.then_some(row))?)?;

    let rounds = soak::run(world, soak)?;
    say(format!(
        "Soak: {rounds} rounds of puts, signals, gets, atomics, calls and collectives; every value was right\n"
    ))?;

    let links = speed::Links::new(world)?;
    let heading = |first| vec![first, "To PE", "Get of 8 B", "Call and reply", "Puts of 1 MiB"];
    let time = |pe: usize| links.time(pe).map(|figures| [&[name.clone(), pe.to_string()], &figures[..]].concat());
    if leaders.len() < world.num_pes() {
        let neighbour = host.translate(1, world).filter(|_| is_leader);
        say(table(world, &heading("Within"), neighbour.map(time).transpose()?)?)?;
    }
    if leaders.len() > 1 {
        // Each host sends to the next in one of three turns, so that none sends and receives at once.
        let (place, mut timed) = (leaders.iter().position(|&pe| pe == me), None);
        for turn in 0..3 {
            world.barrier()?;
            let has_turn = |&place: &usize| turn == if place + 1 == leaders.len() { 2 } else { place % 2 };
            if let Some(place) = place.filter(has_turn) {
                let (next, before) = (leaders[(place + 1) % leaders.len()], cards::Sent::so_far());
                timed = Some([time(next)?, vec![before.busy_since()]].concat());
            }
        }
        say(table(world, &[heading("From"), vec!["Sent through"]].concat(), timed)?)?;
    }
    Ok(say("The check passed".into())?)
}

/// Lines up, under `heading`, the row of each PE that has one. Collective; only PE 0 gets the rows.
fn table(world: &World, heading: &[&str], row: Option<Vec<String>>) -> Result<String> {
    let mut rows = vec![heading.iter().map(ToString::to_string).collect()];
    rows.extend(world.gather_value(0, row)?.into_iter().flatten().flatten());
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths: Vec<_> = (0..heading.len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:<width$}  "));
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    Ok(rows.iter().map(line).collect())
}
