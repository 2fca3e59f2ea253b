//! Small messages with routing and without, among real processes on hosts made of network namespaces.

use anyhow::Result;

use super::samples::Samples;
use super::{BENCH, output};

const JOB: &str = "xtask/hosts with 4 target/release/lamellae-run -n 32 xtask/hosts";

pub fn compare(runs: usize) -> Result<()> {
    println!("\n## 32 PEs on 4 hosts, over TCP\n\n| Kernel | Backend | Direct, Mop/s | Routed | Times better |");
    println!("|---|---|---|---|---|");
    for backend in ["libfabric", "ucx"] {
        let mut samples = Samples::default();
        for routing in (0..runs).flat_map(|_| ["off", "on"]) {
            let settings = format!("LAMELLAE_BACKEND={backend} LAMELLAE_ROUTING={routing}");
            samples
                .add(routing, &output(&format!("{settings} {JOB} {BENCH} --scale 20 histo_steps am_steps am_all"))?)?;
        }
        for kernel in &samples.0 {
            let [direct, routed] = ["off", "on"].map(|routing| &kernel.programs[routing]);
            let (name, lead) = (&kernel.name, kernel.lead(routed, direct));
            println!("| `{name}` | {backend} | {} | {} | {lead:.2} |", direct.spread(), routed.spread());
        }
    }
    Ok(())
}
