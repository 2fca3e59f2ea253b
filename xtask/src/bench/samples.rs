//! The values that runs of the kernels gave.

use std::collections::BTreeMap;

use anyhow::Result;

/// One program's values for one kernel, in rising order.
#[derive(Default)]
pub struct Series(Vec<f64>);

impl Series {
    pub fn add(&mut self, value: f64) {
        self.0.push(value);
        self.0.sort_by(f64::total_cmp);
    }

    pub fn median(&self) -> f64 {
        self.0[self.0.len() / 2]
    }

    /// The median and the range.
    pub fn spread(&self) -> String {
        let [middle, low, high] = [self.median(), self.0[0], self.0[self.0.len() - 1]].map(short);
        format!("{middle} ({low} to {high})")
    }
}

pub struct Kernel {
    pub name: String,
    pub unit: String,
    pub programs: BTreeMap<String, Series>,
}

impl Kernel {
    /// How many times better the first is.
    pub fn lead(&self, first: &Series, second: &Series) -> f64 {
        let ratio = first.median() / second.median();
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
