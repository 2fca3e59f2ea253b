//! Grouping, joining and sorting records.

use anyhow::{Result, ensure};
use foldhash::HashMap;
use lamellae::Sum;
use lamellae::array::Layout;
use lamellae::update::{Add, Update};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::counting::{count_parts, merge};
use crate::{Stage, draw};

const SALES: usize = 3_000_000;

/// A shop, an amount, and the sale's number.
type Sale = [u64; 3];

/// A shop, its takings, its number of sales, and the length of its name.
type Row = [u64; 4];

fn sale(number: usize, shops: usize) -> Sale {
    // Low numbers sell most, and the last shops are not in the list.
    let shop = draw(number) as usize % (1 + draw(!number) as usize % (shops + shops / 10));
    [draw(shop), draw(number) >> 50, number as u64]
}

fn shop(number: usize) -> (u64, String) {
    (draw(number), format!("shop number {number}"))
}

struct Tally;

impl Update<[u64; 2]> for Tally {
    type Operand = u64;

    fn apply([takings, sales]: &mut [u64; 2], amount: u64) {
        (*takings, *sales) = (*takings + amount, *sales + 1);
    }
}

fn group(sales: &[Sale]) -> HashMap<u64, [u64; 2]> {
    let mut totals = HashMap::default();
    sales.iter().for_each(|&[shop, amount, _]| Tally::apply(totals.entry(shop).or_default(), amount));
    totals
}

fn row((&shop, &[takings, sales]): (&u64, &[u64; 2]), name: Option<&String>) -> Option<Row> {
    Some([shop, takings, sales, name?.len() as u64])
}

/// Totals 3 million sales by shop, joins them with 300,000 shops, and sorts the result.
pub(crate) fn join(stage: &Stage<'_>) -> Result<()> {
    let (world, len) = (stage.world, SALES / stage.scale);
    let shops = len / 10 + 1;
    let [all, mine] = [stage.whole(len), stage.share(len)].map(|part| Vec::from_iter(part.map(|at| sale(at, shops))));
    let serial = || {
        let (names, totals): (HashMap<_, _>, _) = ((0..shops).map(shop).collect(), group(&all));
        let mut rows = Vec::from_iter(totals.iter().filter_map(|total| row(total, names.get(total.0))));
        rows.sort_by_key(|row| row[0]);
        rows
    };
    let rayon = || {
        let merge = |mut all: HashMap<u64, [u64; 2]>, more: HashMap<u64, [u64; 2]>| {
            for (shop, [takings, sales]) in more {
                let total = all.entry(shop).or_default();
                *total = [total[0] + takings, total[1] + sales];
            }
            all
        };
        let names: HashMap<_, _> = (0..shops).into_par_iter().map(shop).collect();
        let totals =
            all.par_chunks(len / rayon::current_num_threads() + 1).map(group).reduce_with(merge).unwrap_or_default();
        let mut rows: Vec<_> = totals.par_iter().filter_map(|total| row(total, names.get(total.0))).collect();
        rows.par_sort_by_key(|row| row[0]);
        rows
    };
    let expected = stage.references(serial, rayon, PartialEq::eq)?;
    let result = stage.together("maps", || {
        let (names, totals) = (world.distributed_map()?, world.distributed_map()?);
        names.batch_insert(stage.share(shops).map(shop))?;
        totals.batch_update(Tally, mine.iter().map(|&[shop, amount, _]| (shop, amount)))?;
        world.quiesce()?;
        // The two maps give a shop the same owner.
        let rows = {
            let (names, totals) = (names.local(), totals.local());
            Vec::from_iter(totals.iter().filter_map(|total| row(total, names.get(total.0))))
        };
        let result = world.array::<Row>(world.all_reduce(rows.len(), Sum)?, Layout::Block)?;
        result.put(world.exclusive_scan(rows.len(), Sum)?.unwrap_or(0), &rows)?;
        result.sort_by(|a, b| a[0].cmp(&b[0])).map(|()| result)
    })?;
    ensure!(expected.is_none() || expected == Some(result.to_vec()?), "wrong rows");
    Ok(())
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
enum Channel {
    Shop,
    Web,
    Phone,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Day {
    region: u16,
    number: u32,
    channel: Channel,
}

/// Floating-point totals of 10 million sales, by a struct with 4,380 values. The amounts are whole, so any order gives the same.
pub(crate) fn group_by_day(stage: &Stage<'_>) -> Result<()> {
    let (world, len) = (stage.world, 10_000_000 / stage.scale);
    let sale = |at| {
        let (bits, channels) = (draw(at), [Channel::Shop, Channel::Web, Channel::Phone]);
        let day = Day {
            region: bits as u16 % 4,
            number: (bits >> 8) as u32 % 365,
            channel: channels[(bits >> 40) as usize % 3],
        };
        (day, (bits >> 54) as f64)
    };
    let [all, mine] = [stage.whole(len), stage.share(len)].map(|part| Vec::from_iter(part.map(sale)));
    let total = |part: std::ops::Range<usize>| merge(HashMap::default(), all[part].iter().copied());
    let expected = stage.references(|| total(0..len), || count_parts(len, total), PartialEq::eq)?;
    let totals = world.distributed_map::<Day, f64>()?;
    let count = stage.together("update", || {
        mine.iter().try_for_each(|&(day, amount)| totals.update(Add, day, amount)).and_then(|()| totals.count())
    })?;
    if let Some(expected) = expected {
        let found = totals.batch_get(expected.keys().copied())?;
        ensure!(count == expected.len() && found.into_iter().eq(expected.into_values().map(Some)), "wrong totals");
    }
    Ok(())
}

/// A stable sort of 3 million records of 24 bytes.
pub(crate) fn sort(stage: &Stage<'_>) -> Result<()> {
    let (len, by_shop) = (SALES / stage.scale, |a: &Sale, b: &Sale| a[0].cmp(&b[0]));
    let sales = stage.world.array::<Sale>(len, Layout::Block)?;
    sales.for_each_mut(|at, place| *place = sale(at, len / 10 + 1))?;
    let [mut one, mut other] = [(); 2].map(|()| Vec::from_iter(stage.whole(len).map(|at| sale(at, len / 10 + 1))));
    stage.references(|| one.sort_by(by_shop), || other.par_sort_by(by_shop), |(), ()| true)?;
    stage.together("sort_by", || sales.sort_by(by_shop))?;
    ensure!(one == other && (stage.world.my_pe() > 0 || sales.to_vec()? == one), "wrong order");
    Ok(())
}
