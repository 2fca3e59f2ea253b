//! Collectives on serde values, which may hold handles.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::two_level::{bundle, unbundle};
use super::{Call, CollectiveOp};
use crate::base::{Boxed, Inside, Place};
use crate::codec::{self, take, take_slice};
use crate::lifetimes::{Exports, Imports, Recipients};
use crate::{Error, Min, Result, Wire};

/// In place of a table's length: the value could not be encoded, and the reason stands for it.
const FAILED: u64 = u64::MAX;

impl CollectiveOp<'_> {
    /// The value, the table of its handles, and the table's length. The PEs must have agreed to deliver it.
    fn pack<T: Wire>(&self, value: Option<T>, to: Recipients) -> Vec<u8> {
        let (mut exports, mut bytes) = (Exports::new(&self.rt.lifetimes, to), Vec::new());
        let encoded = value.ok_or_else(|| Error::Encode("the root gave no value".into())).and_then(|value| {
            let _encoding = exports.collect();
            Imports::own(&self.rt.lifetimes).lend(|| codec::encode_to_vec(&value, &mut bytes))
        });
        match encoded {
            Ok(()) => {
                let table = exports.commit(&self.rt.lifetimes);
                bytes.extend(table.iter().chain(&(table.len() as u64).to_le_bytes()));
                bytes
            }
            Err(Error::Encode(cause)) => [cause.as_bytes(), &FAILED.to_le_bytes()].concat(),
            Err(other) => [other.to_string().as_bytes(), &FAILED.to_le_bytes()].concat(),
        }
    }

    fn unpack<T: Wire>(&self, rank: usize, mut bytes: &[u8]) -> Result<T> {
        let from = self.hierarchy.all.pes[rank];
        let mut take_last = |len: usize| {
            let start = bytes.len().saturating_sub(len);
            take_slice(&mut bytes.split_off(start..).unwrap_or_default(), len)
        };
        let table = match take(&mut take_last(size_of::<u64>())?)? {
            FAILED => return Err(Error::Encode(format!("on PE {from}: {}", String::from_utf8_lossy(bytes)))),
            len => take_last(len as usize)?,
        };
        let _inside = Inside::new(Place::Collective);
        Imports::new(&self.rt.lifetimes, from, table)?.lend(|| codec::decode_whole(bytes))
    }

    /// Unpacks every block, even after a failure, so that every handle is accounted for.
    fn unpack_all<T: Wire>(&self, blocks: Vec<Vec<u8>>) -> Result<Vec<T>> {
        let values: Vec<_> = blocks.iter().enumerate().map(|(rank, block)| self.unpack(rank, block)).collect();
        values.into_iter().collect()
    }

    /// Broadcasts once the PEs have agreed on `call`.
    pub(crate) async fn share<T: Wire>(&mut self, call: Call, root: usize, value: Option<T>) -> Result<T> {
        let all = &self.hierarchy.all;
        let bytes = if all.rank == root { self.pack(value, Recipients::All(all.clone())) } else { Vec::new() };
        let bytes = self.broadcast_unsized(call, root, bytes).await?;
        self.unpack(root, &bytes)
    }

    /// Meets, and fails on every PE if `outcome`, which is that of `what`, is a failure on any.
    pub(crate) async fn settle<R>(&mut self, call: Call, what: &str, outcome: Result<R>) -> Result<R> {
        self.settle_failure(call, what, outcome.as_ref().err()).await.and(outcome)
    }

    pub(super) fn settle_failure<'a>(
        &'a mut self,
        call: Call,
        what: &'a str,
        failure: Option<&'a Error>,
    ) -> Boxed<'a, ()> {
        Box::pin(async move {
            let mut first = [if failure.is_some() { self.team.my_pe() } else { usize::MAX }];
            self.all_reduce_slice(call, None, &mut first, &Min).await?;
            let [pe @ ..usize::MAX] = first else { return Ok(()) };
            let cause: String = self.share(call, pe, failure.map(Error::to_string)).await?;
            let pe = self.hierarchy.all.pes[pe];
            Err(failure
                .cloned()
                .unwrap_or_else(|| Error::InvalidArgument(format!("{what} failed on PE {pe}: {cause}"))))
        })
    }

    /// All-gathers once the PEs have agreed.
    pub(crate) async fn exchange<T: Wire>(&mut self, value: T) -> Result<Vec<T>> {
        let mine = self.pack(Some(value), Recipients::All(self.hierarchy.all.clone()));
        let blocks = self.all_gather_slices(mine.into()).await?;
        self.unpack_all(blocks)
    }

    /// Gives every member a value for each host, which `merge` has made of those of its members. The PEs must have agreed.
    pub(crate) async fn exchange_by_host<T: Serialize + DeserializeOwned>(
        &mut self,
        value: &T,
        merge: fn(T, T) -> T,
    ) -> Result<Vec<T>> {
        let (hierarchy, mut everything) = (self.hierarchy, Vec::new());
        let blocks = self.gather_blocks(&hierarchy.host, 0, codec::to_vec(value)).await?;
        if let (Some(blocks), Some(leaders)) = (blocks, &hierarchy.leaders) {
            let values = blocks.iter().map(|block| codec::from_slice(block)).collect::<Result<Vec<T>>>()?;
            let merged = values.into_iter().reduce(merge).map(|merged| codec::to_vec(&merged));
            everything = bundle(self.all_gather_blocks(leaders, merged.unwrap_or_default()).await?);
        }
        let everything = self.broadcast_block(&hierarchy.host, 0, everything).await?;
        unbundle(&everything, hierarchy.by_host.len())?.into_iter().map(codec::from_slice).collect()
    }

    pub(super) async fn broadcast_value<T: Wire>(&mut self, root: usize, value: Option<T>) -> Result<T> {
        let call = Call::new("broadcast_value").of::<T>().root(root);
        self.agree(call).await?;
        self.share(call, root, value).await
    }

    pub(super) async fn gather_value<T: Wire>(&mut self, root: usize, value: T) -> Result<Option<Vec<T>>> {
        self.agree(Call::new("gather_value").of::<T>().root(root)).await?;
        let mine = self.pack(Some(value), Recipients::One(self.hierarchy.all.pes[root]));
        let blocks = self.gather_slices(root, mine.into()).await?;
        blocks.map(|blocks| self.unpack_all(blocks)).transpose()
    }

    pub(super) async fn all_gather_value<T: Wire>(&mut self, value: T) -> Result<Vec<T>> {
        self.agree(Call::new("all_gather_value").of::<T>()).await?;
        self.exchange(value).await
    }
}
