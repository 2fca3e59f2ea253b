//! Calls that are made of several collectives.
//!
//! Each starts with an exchange that has the call's own name, objects and arguments. So PEs that differ in any of those all get one
//! `Mismatch` that shows it, before any of them has taken a second step.

use super::{Call, Team};
use crate::Result;

impl Team {
    /// Fails unless every PE makes `call`.
    #[track_caller]
    pub(crate) fn meet(&self, call: Call) -> Result<()> {
        self.run(call.name, async |coll| coll.agree(call).await)
    }

    /// The same, and it fails on all if `outcome`, which is that of `what`, is a failure on any.
    #[track_caller]
    pub(crate) fn settle<T>(&self, call: Call, what: &str, outcome: Result<T>) -> Result<T> {
        self.settle_failure(call, what, outcome.as_ref().err()).and(outcome)
    }

    #[track_caller]
    fn settle_failure(&self, call: Call, what: &str, failure: Option<&crate::Error>) -> Result<()> {
        self.run(call.name, async |coll| coll.settle_failure(call, what, failure).await)
    }

    /// Fails unless every PE makes `call` with `arguments` that read alike.
    #[cfg(any(feature = "files", feature = "grid"))]
    #[track_caller]
    pub(crate) fn meet_with(&self, call: Call, arguments: &str) -> Result<()> {
        use std::hash::BuildHasher;

        let digest = foldhash::quality::FixedState::default().hash_one(arguments);
        self.run(call.name, async |coll| {
            let mut least = [digest, !digest];
            coll.all_reduce_slice(call, None, &mut least, &crate::Min).await?;
            if least[0] == !least[1] {
                return Ok(());
            }
            let all = coll.exchange((digest, format!("PE {} called {call} with {arguments}", self.rt.me))).await?;
            let other = all.iter().find(|other| other.0 != all[0].0).unwrap_or(&all[0]);
            Err(crate::Error::Mismatch { first: all[0].1.clone(), second: other.1.clone() })
        })
    }
}
