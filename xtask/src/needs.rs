//! What rows of the matrix need from the machine, and installing it.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Something that a machine may lack.
#[derive(Clone, Copy)]
pub struct Need {
    /// A shell command that succeeds if it is there.
    probe: &'static str,
    /// The Debian packages that supply it.
    packages: &'static str,
    /// What else it takes.
    besides: &'static str,
}

/// A probe that also looks for libclang. Many programs bring in `libclang-cpp`, which is of no use to bindgen.
macro_rules! with_libclang {
    ($probe:literal) => {
        concat!($probe, r" && /sbin/ldconfig -p | grep -q 'libclang[-0-9]*\.so'")
    };
}

pub const LIBFABRIC: Need = Need {
    probe: with_libclang!("pkg-config --exists libfabric && cc --version"),
    packages: "libfabric-dev libclang-dev pkg-config gcc",
    besides: "",
};
pub const UCX: Need = Need {
    probe: with_libclang!("pkg-config --exists ucx"),
    packages: "libucx-dev libclang-dev pkg-config",
    besides: "",
};
pub const C_COMPILERS: Need = Need {
    probe: "cc --version && c++ --version && objcopy --version && pkg-config --version",
    packages: "gcc g++ binutils pkg-config",
    besides: "",
};
pub const MICROMAMBA: Need = Need { probe: "command -v micromamba", packages: "", besides: "install micromamba" };
pub const AARCH64: Need = Need {
    probe: "command -v qemu-aarch64 && command -v aarch64-linux-gnu-gcc && command -v micromamba",
    packages: "",
    besides: "install qemu-user, gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and micromamba",
};
pub const NFTABLES: Need = Need { probe: "command -v nft", packages: "nftables", besides: "" };
pub const NUMPY: Need = Need { probe: "/usr/bin/python3 -c 'import numpy'", packages: "python3-numpy", besides: "" };
pub const VALGRIND: Need = Need { probe: "command -v valgrind", packages: "valgrind", besides: "" };
pub const ROFI: Need = Need {
    probe: with_libclang!("pkg-config --exists libfabric && ls \"${ROFI_DIR:-target/rofi}\"/lib*/librofi.so"),
    packages: LIBFABRIC.packages,
    besides: ", and run `cargo xtask setup rofi` (it does that too) or set ROFI_DIR",
};
pub const HYDRA: Need = Need { probe: "command -v mpiexec.hydra", packages: "mpich", besides: "" };
pub const OPEN_MPI: Need = Need { probe: "command -v mpirun.openmpi", packages: "openmpi-bin libpmix2", besides: "" };
pub const MPICH_HEADERS: Need = Need {
    probe: with_libclang!("echo '#include <mpi.h>' | mpicc.mpich -x c -E -"),
    packages: "",
    besides: "install mpich, libmpich-dev and libclang-dev",
};
pub const SLURM: Need = Need {
    probe: "command -v slurmctld && command -v slurmd && command -v srun && command -v munged && pkg-config --exists pmix",
    packages: "",
    besides: "install slurmctld, slurmd, slurm-client, munge and libpmix-dev; their services need not run",
};
pub const NAMESPACES: Need = Need {
    probe: "unshare --net --uts --mount sh -c 'ip link add type veth && ip link add type bridge'",
    packages: "iproute2 util-linux",
    besides: ", and run as root",
};
pub const SOFT_ROCE: Need = Need {
    probe: "test $(uname -m) = x86_64 && command -v qemu-system-x86_64 && command -v cpio && test -x /sbin/depmod \
            && test -x /usr/bin/rdma && test -e /etc/libibverbs.d/rxe.driver && ! ldd /bin/busybox && /bin/busybox true \
            && (test -f target/rdma/initrd || apt-cache show linux-image-amd64)",
    packages: "qemu-system-x86 busybox-static cpio kmod iproute2 ibverbs-providers",
    besides: ", on x86-64 Debian, whose kernel package is fetched by apt",
};
pub const HIP_HEADERS: Need =
    Need { probe: "echo '#include <hip/hip_version.h>' | cc -E -", packages: "libamdhip64-dev gcc", besides: "" };
pub const PIP: Need = Need { probe: "python3 -m pip --version", packages: "python3-pip", besides: "" };
pub const API_TOOLCHAIN: Need = Need {
    probe: "rustdoc --version | grep -F ' 1.95.'",
    packages: "",
    besides: "what is expected comes from Rust 1.95, and differs between releases; set RUSTUP_TOOLCHAIN=1.95",
};
pub const GPU: Need = Need {
    probe: "nvidia-smi -L | grep -q GPU || test -e /dev/kfd",
    packages: "",
    besides: "no GPU here; take `cargo xtask gpu-bundle` to a host that has one",
};

const ALL: &[Need] =
    &[C_COMPILERS, LIBFABRIC, UCX, VALGRIND, NUMPY, NFTABLES, HYDRA, OPEN_MPI, NAMESPACES, SOFT_ROCE, HIP_HEADERS, PIP];

impl Need {
    pub fn is_met(&self) -> bool {
        let mut probe = Command::new("sh");
        probe
            .args(["-c", self.probe])
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .status()
            .is_ok_and(|status| status.success())
    }

    pub fn fix(&self) -> String {
        if self.packages.is_empty() {
            return self.besides.into();
        }
        format!("install {} (`--install` does){}", self.packages, self.besides)
    }
}

/// Installs the packages for whatever is missing.
pub fn install() -> Result<()> {
    let packages: Vec<_> = ALL.iter().filter(|need| !need.is_met()).map(|need| need.packages).collect();
    if packages.is_empty() {
        return Ok(());
    }
    let script = format!(
        r#"[ "$(id -u)" = 0 ] || sudo=sudo; $sudo apt-get update -qq &&
           $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends {}"#,
        packages.join(" ")
    );
    let status = Command::new("sh").args(["-c", &script]).status().context("cannot run the shell")?;
    ensure!(status.success(), "apt-get failed; install your system's equivalents of: {}", packages.join(" "));
    Ok(())
}
