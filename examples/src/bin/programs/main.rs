//! Whole programs, each beside a serial form and a rayon form: `programs [--scale N] NAME...`.
//!
//! Each makes its own input and checks that all its forms agree. PE 0 prints a line for each form: `program form ms`. It runs
//! the serial and rayon forms while the other PEs sleep, and rayon gets a thread for each PE.

mod counting;
mod dense;
mod files;
mod graph;
mod heat;
mod records;
mod solver;
mod tree;
mod words;

use std::ops::Range;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use lamellae::{Max, World};

type Program = fn(&Stage<'_>) -> Result<()>;

const PROGRAMS: [(&str, Program); 19] = [
    ("kmers", counting::kmers),
    ("hot_keys", counting::hot_keys),
    ("threads", counting::threads),
    ("words", words::words),
    ("group", records::group_by_day),
    ("join", records::join),
    ("sort", records::sort),
    ("pagerank", graph::pagerank),
    ("components", graph::components),
    ("cg", solver::conjugate_gradients),
    ("transpose", dense::transpose),
    ("dot", dense::dot),
    ("axpy", dense::axpy),
    ("select", dense::select),
    ("heat2d", heat::plate),
    ("heat3d", heat::cube),
    ("uts", tree::search),
    ("lines", files::lines),
    ("npy", files::npy),
];

/// Where a program runs, and how its forms are timed.
struct Stage<'a> {
    world: &'a World,
    name: &'static str,
    /// What the sizes are divided by.
    scale: usize,
    pool: &'a rayon::ThreadPool,
}

impl Stage<'_> {
    fn report(&self, form: &str, seconds: f64) {
        if self.world.my_pe() == 0 {
            println!("{} {form} {:.3}", self.name, seconds * 1e3);
        }
    }

    /// Times `work` on PE 0 alone.
    fn alone<T: Send>(&self, form: &str, work: impl FnOnce() -> T + Send) -> Result<Option<T>> {
        self.world.barrier()?;
        let time = || {
            let (start, output) = (Instant::now(), work());
            self.report(form, start.elapsed().as_secs_f64());
            output
        };
        Ok((self.world.my_pe() == 0).then(|| if form == "serial" { time() } else { self.pool.install(time) }))
    }

    /// Times the serial form and the rayon form, checks that they are `alike`, and gives PE 0 the first's answer.
    fn references<T: Send>(
        &self,
        serial: impl FnOnce() -> T + Send,
        rayon: impl FnOnce() -> T + Send,
        alike: impl Fn(&T, &T) -> bool,
    ) -> Result<Option<T>> {
        let (expected, found) = (self.alone("serial", serial)?, self.alone("rayon", rayon)?);
        ensure!(expected.iter().zip(&found).all(|(a, b)| alike(a, b)), "the rayon form is wrong");
        Ok(expected)
    }

    /// Times `work` on all PEs, until the last has finished.
    fn together<T>(&self, form: &str, work: impl FnOnce() -> lamellae::Result<T>) -> Result<T> {
        self.world.barrier()?;
        let (start, output) = (Instant::now(), work()?);
        self.report(form, self.world.all_reduce(start.elapsed().as_secs_f64(), Max)?);
        Ok(output)
    }

    /// This PE's part of `0..len`, as a block layout cuts it.
    fn share(&self, len: usize) -> Range<usize> {
        let start = |pe: usize| len.min(pe * len.div_ceil(self.world.num_pes()));
        start(self.world.my_pe())..start(self.world.my_pe() + 1)
    }

    /// All of `0..len` on PE 0, for the forms that it runs alone.
    fn whole(&self, len: usize) -> Range<usize> {
        0..if self.world.my_pe() == 0 { len } else { 0 }
    }
}

/// Random bits that depend only on `number`.
fn draw(number: usize) -> u64 {
    fastrand::Rng::with_seed((number as u64).wrapping_mul(0xd134_2543_de82_ef95)).u64(..)
}

fn are_close(found: &[f64], expected: &[f64]) -> bool {
    let largest = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
    found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= 1e-9 * largest)
}

fn main() -> Result<()> {
    let names: Vec<_> = PROGRAMS.iter().map(|program| program.0).collect();
    let usage = format!("usage: programs [--scale N] NAME...   with sizes divided by N; `all`, or {}", names.join(" "));
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    lamellae::run(|world| {
        let (scale, chosen) = match &arguments[..] {
            [option, scale, rest @ ..] if option == "--scale" => (scale.parse().ok().filter(|&scale| scale > 0), rest),
            all => (Some(1), all),
        };
        if chosen.is_empty() || !chosen.iter().all(|name| name == "all" || names.contains(&name.as_str())) {
            bail!("{usage}");
        }
        for (name, program) in
            PROGRAMS.into_iter().filter(|(name, _)| chosen.iter().any(|it| it == name || it == "all"))
        {
            let pool = &rayon::ThreadPoolBuilder::new().num_threads(world.num_pes()).build()?;
            program(&Stage { world, name, scale: scale.context(usage.clone())?, pool }).context(name)?;
            world.quiesce()?;
        }
        Ok(())
    })
}
