//! The values that runs of the kernels gave.

use std::collections::BTreeMap;

use anyhow::Result;

/// One program's values for one kernel, in the order of the runs.
#[derive(Default)]
pub struct Series(Vec<f64>);

impl Series {
    pub fn add(&mut self, value: f64) {
        self.0.push(value);
    }

    /// The least, the median and the greatest.
    fn summary(&self) -> [f64; 3] {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        [0, sorted.len() / 2, sorted.len() - 1].map(|at| sorted[at])
    }

    pub fn median(&self) -> f64 {
        self.summary()[1]
    }

    /// The median and the range.
    pub fn spread(&self) -> String {
        let [low, middle, high] = self.summary().map(short);
        format!("{middle} ({low} to {high})")
    }
}

pub struct Kernel {
    pub name: String,
    pub unit: String,
    pub programs: BTreeMap<String, Series>,
}

impl Kernel {
    /// How many times better the first is: the median over the runs, since a host's speed can change from one to the next. If either
    /// has missed a run, it is the ratio of their medians.
    pub fn lead(&self, first: &Series, second: &Series) -> f64 {
        let each = Series(first.0.iter().zip(&second.0).map(|(first, second)| first / second).collect());
        let ratio = if first.0.len() == second.0.len() { each.median() } else { first.median() / second.median() };
        if self.unit.ends_with("/s") { ratio } else { ratio.recip() }
    }
}

/// The kernels, in the order that they were first seen.
#[derive(Default)]
pub struct Samples(pub Vec<Kernel>);

impl Samples {
    /// Adds a program's lines of `kernel value unit`.
    pub fn add(&mut self, program: &str, lines: &str) -> Result<()> {
        for line in lines.lines() {
            let [name, value, unit] = line.split(' ').collect::<Vec<_>>()[..] else { continue };
            let index = self.0.iter().position(|kernel| kernel.name == name).unwrap_or_else(|| {
                self.0.push(Kernel { name: name.into(), unit: unit.into(), programs: BTreeMap::new() });
                self.0.len() - 1
            });
            self.0[index].programs.entry(program.into()).or_default().add(value.parse()?);
        }
        Ok(())
    }

    /// Adds lines that each start with their program's name.
    pub fn add_named(&mut self, lines: &str) -> Result<()> {
        lines.lines().filter_map(|line| line.split_once(' ')).try_for_each(|(program, rest)| self.add(program, rest))
    }
}

/// About three significant digits.
pub fn short(value: f64) -> String {
    format!("{value:.0$}", usize::from(value < 100.0) + usize::from(value < 10.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_that_slows_down_between_two_programs_gives_neither_a_lead() {
        let mut samples = Samples::default();
        for [ours, theirs] in [[100, 100], [100, 300], [300, 300]] {
            samples.add_named(&format!("ours barrier {ours} ns\ntheirs barrier {theirs} ns")).unwrap();
        }
        let kernel = &samples.0[0];
        assert_eq!(kernel.lead(&kernel.programs["ours"], &kernel.programs["theirs"]), 1.0);
        assert_eq!(kernel.programs["theirs"].spread(), "300 (100 to 300)");
    }
}
