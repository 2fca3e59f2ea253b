//! Building and installing the OpenSHMEM library.

mod generate;
mod rows;
mod table;
mod types;

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
pub use rows::rows;

use crate::matrix::networks;

const SOURCES: &str = "lamellae-openshmem";

/// What Rust's standard library needs.
const SYSTEM_LIBRARIES: &str = "-lgcc_s -lpthread -lm -ldl";

fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().to_string_lossy().into_owned();
    let status =
        command.status().with_context(|| format!("cannot run `{program}`; install it (Debian: gcc, binutils)"))?;
    ensure!(status.success(), "`{program}` failed");
    Ok(())
}

/// Replaces `file`, which a running program may have open, with what `make` leaves at the path that it is given.
fn replace(file: &Path, make: impl FnOnce(&Path) -> std::io::Result<()>) -> Result<()> {
    let _ = fs::remove_file(file);
    let made = fs::create_dir_all(file.parent().unwrap_or(file)).and_then(|()| make(file));
    made.with_context(|| format!("cannot write {}", file.display()))
}

/// Installs in `prefix`, with every network whose library is here. Without `optimise`, it builds in less time.
pub fn install(prefix: &Path, optimise: bool) -> Result<()> {
    let networks = networks();
    let features = Vec::from_iter(networks.iter().map(|network| format!("lamellae-openshmem/{network}")));
    let (profile, folder) = if optimise { ("release", "release") } else { ("dev", "debug") };
    let targets = ["build", "-q", "-p", "lamellae-openshmem", "-p", "lamellae", "--lib", "--bin", "lamellae-run"];
    run(Command::new("cargo").args(targets).args(["--profile", profile, "--features", &features.join(" ")]))?;
    let built = Path::new(&std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into())).join(folder);

    let (routines, sources) = (generate::routines(), Path::new(SOURCES));
    let template = |name: &str| fs::read_to_string(sources.join("c").join(name));
    let package = template("lamellae-openshmem.pc")?.replace("@VERSION@", env!("CARGO_PKG_VERSION"));
    let write = |file: &Path, text: &str| replace(file, |file| fs::write(file, text));
    write(
        &prefix.join("lib/pkgconfig/lamellae-openshmem.pc"),
        &package.replace("@SYSTEM_LIBRARIES@", SYSTEM_LIBRARIES),
    )?;
    for (name, text) in [
        ("shmem.h", generate::shmem_h(&template("shmem.h")?, &routines)),
        ("pshmem.h", generate::pshmem_h(&template("pshmem.h")?, &routines)),
        ("shmemx.h", template("shmemx.h")?),
    ] {
        write(&prefix.join("include").join(name), &text)?;
        write(&prefix.join("include/mpp").join(name), &format!("#include \"../{name}\"\n"))?;
    }

    let [glue, names, glue_object, object] =
        ["glue.c", "names", "glue.o", "openshmem.o"].map(|name| built.join("openshmem").join(name));
    write(&glue, &generate::glue(&routines))?;
    write(&names, &generate::names(&routines))?;
    // As C99, so that the generic macros leave the definitions alone.
    let mut compile = Command::new("cc");
    compile.args(["-c", "-std=gnu99", "-fPIC", "-fwrapv", "-fno-plt", "-Wall", if optimise { "-O3" } else { "-O0" }]);
    compile.arg("-I").arg(prefix.join("include")).arg("-I").arg(sources.join("c"));
    run(compile.arg(&glue).arg("-o").arg(&glue_object))?;

    // Both libraries are one object that exports only the routines, so a program may link other Rust code too.
    let crate_archive = built.join("liblamellae_openshmem.a");
    run(Command::new("ld").args(["-r", "--force-group-allocation", "-o"]).args([
        &object,
        &glue_object,
        &crate_archive,
    ]))?;
    let unwanted = ["--strip-debug", "--remove-section=.llvmbc", "--remove-section=.llvmcmd", "--keep-global-symbols"];
    run(Command::new("objcopy").args(unwanted).args([&names, &object]))?;
    let (archive, shared) = (prefix.join("lib/liblamellae-openshmem.a"), "liblamellae-openshmem.so");
    let _ = fs::remove_file(&archive);
    run(Command::new("ar").arg("crs").args([&archive, &object]))?;
    // Its threads and exit handlers outlast a `dlclose`, and the bounds of the handlers' sections are its own.
    let (flags, script) =
        ("-Wl,--gc-sections,--build-id,--no-undefined,-z,now,-z,nodelete", names.with_extension("map"));
    write(&script, "{ local: __start_*; __stop_*; };\n")?;
    let mut link = Command::new("cc");
    link.args(["-shared", flags, &format!("-Wl,-soname,{shared}"), "-Xlinker", "--version-script", "-Xlinker"]);
    run(link
        .args([&script, &object])
        .args(SYSTEM_LIBRARIES.split(' '))
        .arg("-o")
        .arg(prefix.join("lib").join(shared)))?;

    let copy = |from: &Path, to: &str| replace(&prefix.join(to), |file| fs::copy(from, file).map(drop));
    copy(&built.join("lamellae-run"), "bin/lamellae-run")?;
    for (script, name) in [("oshcc", "oshcc"), ("oshcc", "oshc++"), ("oshrun", "oshrun")] {
        copy(&sources.join("bin").join(script), &format!("bin/{name}"))?;
    }
    let backends = Vec::from_iter(["shared memory"].into_iter().chain(networks)).join(", ");
    eprintln!("installed {} routines in {}, for {backends}", routines.len(), prefix.display());
    Ok(())
}
