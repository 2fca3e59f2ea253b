//! The transport that `TEST_NETWORK` names, with its default options, and what a job says about its choice of network.

use std::sync::Arc;

use lamellae::{Builder, Transport, World};
use lamellae_core::bootstrap::Pmi;
use lamellae_core::{Bootstrap, conformance};

use crate::harness::{be_a_pe, check_finished, command, is_job};
use crate::launcher::{finish, pe_counts};

/// Opens the transport, and leaves the launcher.
fn open_rdma() -> Arc<dyn Transport> {
    let pmi = Pmi::from_env().unwrap().unwrap();
    let transport: Arc<dyn Transport> = match &*std::env::var("TEST_NETWORK").unwrap() {
        #[cfg(feature = "libfabric")]
        "libfabric" => Arc::new(lamellae_libfabric::Libfabric::open(&pmi, &Default::default()).unwrap()),
        #[cfg(feature = "ucx")]
        "ucx" => Arc::new(lamellae_ucx::Ucx::open(&pmi, &Default::default()).unwrap()),
        other => panic!("this build has no network `{other}`"),
    };
    pmi.finalize().unwrap();
    assert!(!transport.caps().software_rma && transport.hosts().num_hosts() > 1, "this is not RDMA between hosts");
    transport
}

#[test]
#[ignore = "needs hosts with RDMA"]
fn the_transport_conforms() {
    let test = || ();
    if is_job() {
        let report = conformance::run(&*open_rdma()).unwrap();
        return assert!(report.not_run.iter().all(|check| ["direct pointers", "own collectives"].contains(check)));
    }
    for pes in pe_counts() {
        let job = finish(command(&test, pes).spawn().unwrap(), b"");
        assert!(job.status.success() && job.stdout.matches("1 passed").count() == pes, "{job:?}");
    }
}

#[test]
#[ignore = "needs hosts with RDMA"]
fn the_others_hear_that_a_pe_was_killed() {
    let program = |world: &World| -> lamellae::Result<()> {
        let region = world.region::<u8>(100_000)?;
        for round in 0.. {
            region.put_all(0, &[1; 100_000])?;
            if round == 3 && world.my_pe() == 1 {
                rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL).unwrap();
            }
            world.barrier()?;
        }
        Ok(())
    };
    if std::env::var_os("TEST_IS_PE").is_some() {
        return println!("{:?}", Builder::new().run_on(open_rdma(), program));
    }
    // A launcher that saw the signal would end the others before they could notice, so each PE is a grandchild.
    if is_job() {
        let mut pe = std::process::Command::new(std::env::current_exe().unwrap());
        return println!("{}", pe.args(std::env::args_os().skip(1)).env("TEST_IS_PE", "1").status().unwrap());
    }
    for pes in pe_counts() {
        let job = finish(command(&program, pes).spawn().unwrap(), b"");
        let survivors = job.stdout.matches("Err(PeerFailed: PE 1 failed").count();
        assert!(job.stdout.contains("SIGKILL") && survivors == pes - 1, "{job:?}");
    }
}

#[test]
#[ignore = "needs hosts with RDMA"]
fn a_job_that_falls_back_to_tcp_says_so_once_unless_it_asked() {
    let program = |world: &World| Ok(world.barrier()?);
    if is_job() {
        be_a_pe(Builder::new(), program);
    }
    let pes = pe_counts()[0];
    for is_named in [false, true] {
        let mut command = command(&program, pes);
        // The verbs library then finds no card, as if its driver were missing.
        command.env("SYSFS_PATH", "/nonexistent").env("FI_VERBS_DEVICE_NAME", "none").env("UCX_MODULES", "^ib,rdmacm");
        command.envs([("LAMELLAE_OFI_PROVIDER", "tcp"), ("UCX_TLS", "tcp,self")].into_iter().filter(|_| is_named));
        let job = finish(command.spawn().unwrap(), b"");
        check_finished(&job.stdout, pes);
        let warnings = job.stderr.matches("lamellae: this job runs over TCP, although this host has RDMA").count();
        assert_eq!(warnings, usize::from(!is_named), "{job:?}");
    }
}

#[cfg(feature = "ucx")]
#[test]
fn ucx_finds_none_of_our_settings_invalid() {
    let program = |world: &World| Ok(world.barrier()?);
    if is_job() {
        be_a_pe(Builder::new().backend(lamellae::Backend::Ucx), program);
    }
    for transports in ["tcp,self", "sm,self"] {
        let variables = [("UCX_TLS", transports), ("UCX_LOG_LEVEL", "warn")];
        let job = finish(command(&program, 2).envs(variables).spawn().unwrap(), b"");
        assert!(job.status.success() && !job.stdout.contains("UCX  WARN"), "{transports}: {job:?}");
    }
}
