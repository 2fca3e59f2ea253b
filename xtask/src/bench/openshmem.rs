//! `peers/openshmem.c`, built against our OpenSHMEM library and against Open MPI's.

use anyhow::Result;

use super::samples::Samples;
use super::{LINKS, output};

const FOLDER: &str = "target/peers/lamellae";

pub fn compare(runs: usize) -> Result<()> {
    crate::openshmem::install(FOLDER.as_ref(), true)?;
    output(&format!("{FOLDER}/bin/oshcc -O3 peers/openshmem.c -o {FOLDER}/kernels"))?;
    for link in &LINKS {
        let mut samples = [Samples::default(), Samples::default()];
        for run in 1..=runs {
            eprintln!("openshmem {}: run {run} of {runs}", link.name);
            for (samples, memory) in samples.iter_mut().zip(["heap", "statics"]) {
                for backend in link.backends {
                    let job = format!("{FOLDER}/bin/oshrun -np 2 {FOLDER}/kernels {} {memory}", link.scale);
                    samples.add(backend, &output(&format!("LAMELLAE_BACKEND={backend} {} {job}", link.settings))?)?;
                }
                samples.add_named(&output(&format!("peers/run {} {memory}", link.name))?)?;
            }
        }
        let ours: String =
            link.backends.iter().map(|backend| format!(" Over {backend} | Times better | On statics |")).collect();
        let head = format!("| Kernel | Unit | Open MPI |{ours}");
        println!("\n## OpenSHMEM: {}\n\n{head}\n{}|", link.title, "|---".repeat(head.matches('|').count() - 1));
        for kernels @ (heap, _) in samples[0].0.iter().zip(&samples[1].0) {
            let Some(peer) = heap.programs.get("openshmem") else { continue };
            print!("| `{}` | {} | {} |", heap.name, heap.unit, peer.spread());
            for &backend in link.backends {
                let lead = |it: &super::samples::Kernel| {
                    let peer = it.programs.get("openshmem");
                    peer.map_or("no peer".into(), |peer| format!("{:.2}", it.lead(&it.programs[backend], peer)))
                };
                print!(" {} | {} | {} |", heap.programs[backend].spread(), lead(kernels.0), lead(kernels.1));
            }
            println!();
        }
    }
    Ok(())
}
