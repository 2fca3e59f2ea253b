//! Serde types with attributes, by each way that a value can travel. The codec's own tests have many more types.

use std::collections::BTreeMap;

use lamellae::{Darc, Error, Mutex, OneSidedRegion};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::harness::{job, ring};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Order {
    #[serde(skip)]
    Local,
    Deposit(u32),
    Withdraw(u32),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Record {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tags: Vec<u32>,
    values: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
enum Event {
    Tick,
    Note {
        #[serde(flatten)]
        fields: BTreeMap<String, Value>,
    },
}

type Mixed = (Option<Order>, Record, Vec<Event>);

fn samples() -> [Mixed; 4] {
    let record = |tags: &[u32]| Record { tags: tags.into(), values: vec![7, 0] };
    let note = Event::Note { fields: [("text".into(), json!([1, {"a": null}]))].into() };
    [
        (None, record(&[1]), vec![]),
        (None, record(&[]), vec![]),
        (Some(Order::Deposit(5)), record(&[1]), vec![]),
        (Some(Order::Withdraw(5)), record(&[]), vec![Event::Tick, note]),
    ]
}

message!(Keep(log: Darc<Mutex<Vec<Mixed>>>, value: Mixed) -> Mixed = |_| {
    log.lock().push(value.clone());
    value
});

#[test]
fn attributes_survive_messages_collectives_and_maps() {
    job(|world| {
        let ((me, next, _), log, map) = (ring(world), world.darc(Mutex::new(Vec::new()))?, world.distributed_map()?);
        for value in samples() {
            world.send(next, Keep(log.clone(), value.clone()))?;
            assert_eq!(world.call(next, Keep(log.clone(), value.clone()))?, value);
            assert_eq!(world.broadcast_value(0, Some(value.clone()))?, value);
            assert_eq!(world.all_gather_value(value.clone())?, vec![value.clone(); world.num_pes()]);
            map.insert(me, value.clone())?;
            assert_eq!(map.get(me)?, Some(value));
        }
        let local = (Some(Order::Local), samples()[0].1.clone(), vec![]);
        assert_error!(world.send(next, Keep(log.clone(), local)), Error::Encode(_), "Keep", "Order::Local");
        world.quiesce()?;
        assert_eq!(*log.lock(), samples().map(|value| [value.clone(), value]).concat());
        Ok(())
    });
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Source {
    Constant(u64),
    Regions { regions: Vec<OneSidedRegion<u64>> },
}

message!(Total(source: Source) -> u64 = |_| match source {
    Source::Constant(number) => number,
    Source::Regions { regions } => regions.iter().map(|region| region.part().get_value(0).unwrap()).sum(),
});

#[test]
fn handles_travel_inside_types_that_serde_buffers() {
    job(|world| {
        let regions = (0..12).map(|_| world.one_sided_region(1)).collect::<Result<Vec<_>, _>>()?;
        regions.iter().try_for_each(|region| region.local()?.put(0, &[2]))?;
        assert_eq!(world.call(ring(world).1, Total(Source::Regions { regions }))?, 24);
        assert_eq!(world.call(ring(world).1, Total(Source::Constant(3)))?, 3);
        Ok(())
    });
}
