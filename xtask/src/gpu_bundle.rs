//! Packing the GPU tests and benchmarks into a folder that runs on a host without Rust.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

const LIMIT: u64 = 40 << 20;

/// Each program's source, and its name in the bundle. The stand-in drivers are not among them.
const PROGRAMS: [(&str, &str); 5] = [
    ("lamellae-gpu/tests/device/main.rs", "test-device"),
    ("runtime/tests/gpu/main.rs", "test-runtime"),
    ("examples/src/bin/halo/main.rs", "halo"),
    ("examples/src/bin/bench/main.rs", "bench"),
    ("examples/src/bin/beside_cudarc.rs", "beside_cudarc"),
];

/// Sources for the host's own compiler.
const KERNELS: [&str; 3] = [
    "examples/src/bin/halo/diffuse.hip",
    "lamellae-gpu/tests/header/ring.cu",
    "lamellae-gpu/include/lamellae_kernel.h",
];

const SCRIPT: &str = r#"#!/bin/sh
# Runs Lamellae's GPU tests, example and benchmarks on this host's GPU. It fails if there is none.
# On AMD, set KERNEL to the output of `hipcc --genco diffuse.hip`; the tests that launch PTX are not run there.
cd "$(dirname "$0")" || exit
export GPU_TEST_REAL=1
status=0
step() {
    echo "== $*"
    timeout -k 10 "$limit" "$@" || { echo "FAILED: $*"; status=1; }
}
[ -z "$KERNEL" ] || { export LAMELLAE_GPU=hip; skip="--skip kernel"; echo "not run: the tests whose names hold 'kernel'"; }
nvidia-smi --query-gpu=name,driver_version --format=csv,noheader 2>/dev/null
limit=60
step env LAMELLAE_PES=2 ./halo --barriers 100000 200 $KERNEL
[ $status = 0 ] || exit 1
for way in --barriers --copies ""; do
    step env LAMELLAE_PES=3 ./halo $way 100000 200 $KERNEL
    # Small halos, for the time of a step: on one PE, and on threads and processes, mapped and through pinned buffers.
    step env LAMELLAE_PES=1 ./halo $way 1000 20000 $KERNEL
    for shortcut in on off; do
        two="env LAMELLAE_PES=2 LAMELLAE_NODE_SHORTCUT=$shortcut"
        step $two LAMELLAE_BACKEND=local LAMELLAE_GPU_DEVICE=0 ./halo $way 1000 20000 $KERNEL
        step $two ./halo $way 1000 3000 $KERNEL
    done
done
# More threads than can wait at once.
step env LAMELLAE_PES=8 LAMELLAE_BACKEND=local CUDA_DEVICE_MAX_CONNECTIONS=4 ./halo 1000 200 $KERNEL
step env LAMELLAE_PES=2 LAMELLAE_GPU_DEVICE=0 ./bench gpu_put8 gpu_putbw
step env LAMELLAE_PES=2 LAMELLAE_GPU_DEVICE=0 LAMELLAE_NODE_SHORTCUT=off ./bench --scale 20 gpu_put8 gpu_putbw
for shortcut in on off; do
    [ -n "$KERNEL" ] || step env LAMELLAE_PES=3 LAMELLAE_NODE_SHORTCUT=$shortcut ./beside_cudarc
done
if [ -z "$KERNEL" ] && command -v nvcc >/dev/null; then
    built=$(mktemp -d)
    step nvcc -arch=native -cubin -x cu diffuse.hip -o "$built/diffuse"
    step env LAMELLAE_PES=3 ./halo 1000 200 "$built/diffuse"
    step nvcc -arch=native -cubin ring.cu -o "$built/ring"
    step env RING_KERNEL="$built/ring" ./test-runtime --ignored kernel_header
    rm -r "$built"
else
    echo "not run: the kernel header, which needs nvcc"
fi
limit=900
step ./test-device --test-threads 1 --skip standin:: $skip
step ./test-runtime --test-threads 1 --skip standin:: $skip
[ $status = 0 ] && echo "gpu-bundle: passed" || echo "gpu-bundle: FAILED"
exit $status
"#;

pub fn run(folder: &str) -> Result<()> {
    let packages = "-p lamellae-gpu -p lamellae -p lamellae-examples --features lamellae-examples/cudarc";
    let targets = "--test device --test gpu --bin halo --bin bench --bin beside_cudarc";
    let output = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()))
        .args(format!("build --release --message-format json-render-diagnostics {packages} {targets}").split(' '))
        .env("CARGO_PROFILE_RELEASE_STRIP", "true")
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run cargo")?;
    ensure!(output.status.success(), "the build failed");
    let (messages, folder) = (String::from_utf8(output.stdout)?, Path::new(folder));
    std::fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    let mut bytes = 0;
    for source in KERNELS.map(Path::new) {
        bytes += std::fs::copy(source, folder.join(source.file_name().context("a kernel has no name")?))?;
    }
    for (source, name) in PROGRAMS {
        let mut built = messages.lines().filter(|message| message.contains(&format!("/{source}\"")));
        let program = built.find_map(|message| message.split_once(r#""executable":""#)?.1.split('"').next());
        bytes += std::fs::copy(program.with_context(|| format!("cargo did not build {source}"))?, folder.join(name))?;
    }
    let script = folder.join("run");
    std::fs::write(&script, SCRIPT)
        .and_then(|()| std::fs::set_permissions(&script, PermissionsExt::from_mode(0o755)))?;
    ensure!(bytes < LIMIT, "the bundle has {bytes} bytes, which is over the limit of {LIMIT}");
    println!("{}: {:.1} MiB; copy it to a GPU host, and start `run` there", folder.display(), bytes as f64 / 1048576.0);
    Ok(())
}
