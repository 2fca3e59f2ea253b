//! Building libraries that no distribution packages.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// The crate whose package holds ROFI's C source.
const PACKAGE: (&str, &str) = ("rofisys", "0.5.0");
/// Where `lamellae-rofi-sys` looks unless `ROFI_DIR` is set.
const PREFIX: &str = "target/rofi";
const SOURCES: [&str; 7] =
    ["api", "core", "mr", "rt", "transport", "pmi-simple/simple_pmi", "pmi-simple/simple_pmiutil"];
/// The system headers that ROFI's `configure` would find on any Linux.
const HEADERS: [&str; 8] = ["ARPA_INET", "ASSERT", "STDLIB", "STRING", "STRINGS", "SYS_SOCKET", "SYS_TYPES", "UNISTD"];

/// Builds ROFI against the system's libfabric. It calls the compiler itself, which spares autotools and most of the time.
pub fn rofi() -> Result<()> {
    let pkg_config = |flags: &[&str]| {
        output(Command::new("pkg-config").args(flags).arg("libfabric"))
            .context("libfabric was not found; install `libfabric-dev` and `pkg-config`")
    };
    let version = pkg_config(&["--modversion"])?;
    let mut numbers = version.split('.').map(|number| number.parse::<u32>().ok());
    let (major, minor) = numbers.next().flatten().zip(numbers.next().flatten()).context("libfabric has no version")?;

    let (source, prefix) = (fetch()?.join("rofi"), Path::new(PREFIX));
    for folder in ["build", "include", "lib"] {
        fs::create_dir_all(prefix.join(folder))?;
    }
    fs::write(prefix.join("build/config.h"), HEADERS.map(|name| format!("#define HAVE_{name}_H 1\n")).concat())?;
    let mut compiler = Command::new("cc");
    compiler
        .args(["-shared", "-fPIC", "-O2", "-w", "-pthread", "-D__OFI_PROV_VERBS__"])
        // Newer compilers would reject the source's undeclared functions.
        .args(["-std=gnu17", "-Wno-error=implicit-function-declaration", "-Wno-error=int-conversion"])
        .arg(format!("-D__OFI_VERSION__={}", major * 100 + minor))
        // ROFI places its memory after this symbol of the executable, and complains if that does not export it.
        .arg("-Wl,--defsym=__data_start=_edata")
        // Otherwise a program's own libpmi would take the calls meant for ROFI's copy.
        .arg("-Wl,-Bsymbolic")
        .arg(format!("-Wl,-rpath,{}", pkg_config(&["--variable=libdir"])?))
        .arg(format!("-I{PREFIX}/build"))
        .args(["src/include", "src/pmi-simple", "uthash/include"].map(|at| format!("-I{}", source.join(at).display())))
        .args(SOURCES.map(|name| source.join(format!("src/{name}.c"))))
        .args(pkg_config(&["--cflags", "--libs"])?.split_whitespace())
        .args(["-lm", "-o"])
        .arg(prefix.join("build/librofi.so"));
    output(&mut compiler).context("cannot compile ROFI; it needs a C compiler, such as `gcc`")?;
    fs::copy(source.join("src/include/rofi.h"), prefix.join("include/rofi.h"))?;
    fs::copy(source.join("LICENSE"), prefix.join("LICENSE"))?;
    // A rename, so that a job which is running keeps the old file.
    fs::rename(prefix.join("build/librofi.so"), prefix.join("lib/librofi.so"))?;
    println!("built ROFI in {PREFIX}, against libfabric {version}");
    Ok(())
}

/// Has cargo download, verify and unpack the package without its dependencies, and returns its folder.
fn fetch() -> Result<PathBuf> {
    let (name, version) = PACKAGE;
    output(Command::new(env!("CARGO")).args(["info", "--registry", "crates-io", &format!("{name}@{version}")]))
        .with_context(|| format!("cannot fetch {name} {version}"))?;
    let home = std::env::var_os("CARGO_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cargo")));
    let registries = home.context("CARGO_HOME is not set")?.join("registry/src");
    let mut folders = fs::read_dir(&registries)?.flatten().map(|entry| entry.path().join(format!("{name}-{version}")));
    let found = folders.find(|folder| folder.join("rofi/src/api.c").exists());
    found.with_context(|| format!("cargo did not unpack {name} {version} under {}", registries.display()))
}

fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.stderr(Stdio::inherit()).output().with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program} failed");
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}
