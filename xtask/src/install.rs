//! Using the crates from outside the checkout, in each way that a user would.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A user's program and its test.
const PROGRAM: &str = r#"
use lamellae::{Am, Result, Sum, World};

#[derive(serde::Serialize, serde::Deserialize)]
struct Square(usize);

impl Am for Square {
    type Output = usize;

    async fn run(self, _: &World) -> usize {
        self.0 * self.0
    }
}

fn squares(world: &World) -> Result<usize> {
    let square = world.call((world.my_pe() + 1) % world.num_pes(), Square(world.my_pe() + 1))?;
    world.all_reduce(square, Sum)
}

fn main() -> Result<()> {
    lamellae::run(|world| squares(world).map(|sum| println!("sum {sum}")))
}

#[test]
fn on_three_pes() {
    assert_eq!(lamellae::testing::Job::new(3).run(|world| Ok(squares(world)?)), [14; 3]);
}
"#;

/// Checks the working tree as it is, committed or not. `features` are turned on in the packaged `lamellae`.
pub fn check(features: &[&str]) -> Result<()> {
    let scratch = Scratch::new()?;
    let url = scratch.snapshot()?;
    scratch.use_in("by-git", &format!("git = {url:?}"), "")?;
    println!("a git dependency runs on 3 PEs");

    let patches = scratch.package()?;
    let program = scratch.use_in("packaged", &format!("version = {VERSION:?}, features = {features:?}"), &patches)?;
    let tested = scratch.run("packaged", "cargo test -q", &[])?;
    ensure!(tested.contains("1 passed"), "the user's test did not run: {tested}");
    println!("the packages hold their licences and README, and run on 3 PEs");

    let root = scratch.path("installed");
    scratch.run("", "cargo install -q --debug --locked lamellae --git", &[&url, "--root", &root])?;
    expect_sums(&scratch.run("", "timeout 60 installed/bin/lamellae-run -n 3", &[&program])?)?;
    println!("`cargo install` gives a lamellae-run that starts 3 PEs");
    Ok(())
}

fn expect_sums(output: &str) -> Result<()> {
    ensure!(output == "sum 14\n".repeat(3), "three PEs should each have printed `sum 14`, not {output:?}");
    Ok(())
}

/// A folder outside the checkout, which is removed afterwards.
struct Scratch {
    name: String,
    folder: PathBuf,
}

impl Scratch {
    fn new() -> Result<Self> {
        let name = format!("lamellae-check-{}", std::process::id());
        let folder = std::env::temp_dir().join(&name);
        fs::create_dir(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        Ok(Self { name, folder })
    }

    fn path(&self, inside: &str) -> String {
        self.folder.join(inside).display().to_string()
    }

    /// Runs `words` and `more` in `place`, which is inside this folder unless it is absolute, and returns the output.
    fn run(&self, place: impl AsRef<Path>, words: &str, more: &[&str]) -> Result<String> {
        let mut command = Command::new("env");
        for (name, _) in std::env::vars_os() {
            if ["LAMELLAE_", "GIT_"].iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes())) {
                command.env_remove(name);
            }
        }
        command.args(words.split(' ')).args(more).current_dir(self.folder.join(place)).stderr(Stdio::inherit());
        command.env("CARGO_TARGET_DIR", self.path("target"));
        command.envs([("CARGO_INCREMENTAL", "0"), ("CARGO_PROFILE_DEV_DEBUG", "0")]);
        let output = command.output().with_context(|| format!("cannot run `{words}`"))?;
        let said = String::from_utf8(output.stdout)?;
        ensure!(output.status.success(), "`{words} {}` failed: {}\n{said}", more.join(" "), output.status);
        Ok(said)
    }

    /// Commits a copy of the files that git does not ignore to a new repository, and returns its URL.
    fn snapshot(&self) -> Result<String> {
        let files = self.run(std::env::current_dir()?, "git ls-files -z --cached --others --exclude-standard", &[])?;
        let copy = self.folder.join(&self.name);
        for file in files.split_terminator('\0').map(Path::new) {
            let target = copy.join(file);
            fs::create_dir_all(target.parent().expect("it is inside the copy"))?;
            match fs::read_link(file) {
                Ok(link) => std::os::unix::fs::symlink(link, target)?,
                Err(_) if file.is_file() => drop(fs::copy(file, target)?),
                Err(_) => {}
            }
        }
        self.run(&copy, "git init -q", &[])?;
        self.run(&copy, "git add -A", &[])?;
        self.run(&copy, "git -c user.name=check -c user.email= commit -q --no-verify --no-gpg-sign -m snapshot", &[])?;
        Ok(format!("file://{}", copy.display()))
    }

    /// Packs and unpacks each published crate, and returns the manifest section that puts them in the registry's place.
    fn package(&self) -> Result<String> {
        let private =
            ["lamellae-embed", "lamellae-examples", "lamellae-openshmem", "lamellae-gpu-standin", "xtask", "xtask-api"];
        let excluded = private.map(|name| ["--exclude", name]);
        self.run(&self.name, "cargo package -q --workspace --no-verify", excluded.as_flattened())?;
        let mut patches = String::from("[patch.crates-io]\n");
        for entry in fs::read_dir(self.path("target/package"))? {
            let file = entry?.file_name().to_string_lossy().into_owned();
            let Some(name) = file.strip_suffix(&format!("-{VERSION}.crate")) else { continue };
            self.run("", "tar -xzf", &[&format!("target/package/{file}")])?;
            let unpacked = self.folder.join(format!("{name}-{VERSION}"));
            for file in ["LICENSE-APACHE", "LICENSE-MIT", "README.md"] {
                ensure!(fs::read(unpacked.join(file)).ok() == Some(fs::read(file)?), "{name} lacks {file}");
            }
            let manifest = fs::read_to_string(unpacked.join("Cargo.toml"))?;
            for key in ["description", "keywords", "categories", "readme", "rust-version", "license"] {
                ensure!(manifest.contains(&format!("\n{key} = ")), "{name} has no {key}");
            }
            patches += &format!("{name} = {{ path = {unpacked:?} }}\n");
        }
        Ok(patches)
    }

    /// Builds and runs a crate that gets `lamellae` from `source`, and returns the path of its program.
    fn use_in(&self, name: &str, source: &str, patches: &str) -> Result<String> {
        let root = self.folder.join(name);
        fs::create_dir_all(root.join("src"))?;
        fs::write(root.join("src/main.rs"), PROGRAM)?;
        let manifest = format!(
            "[workspace]\n[package]\nname = {name:?}\nedition = \"2024\"\n[dependencies]\nlamellae = {{ {source} }}\n\
             serde = {{ version = \"1\", features = [\"derive\"] }}\n{patches}"
        );
        fs::write(root.join("Cargo.toml"), manifest)?;
        // With the same versions of other crates, the three builds share them.
        fs::copy("Cargo.lock", root.join("Cargo.lock"))?;
        self.run(name, "cargo build -q", &[])?;
        let program = self.path(&format!("target/debug/{name}"));
        expect_sums(&self.run("", "LAMELLAE_PES=3 timeout 60", &[&program])?)?;
        Ok(program)
    }
}

impl Drop for Scratch {
    /// Also removes cargo's clones of the snapshot, which bear its name.
    fn drop(&mut self) {
        let home =
            std::env::var_os("CARGO_HOME").map(PathBuf::from).or(std::env::home_dir().map(|it| it.join(".cargo")));
        let caches = home.iter().flat_map(|home| ["git/db", "git/checkouts"].map(|cache| home.join(cache)));
        for clone in caches.flat_map(fs::read_dir).flatten().flatten() {
            if clone.file_name().to_string_lossy().starts_with(&format!("{}-", self.name)) {
                let _ = fs::remove_dir_all(clone.path());
            }
        }
        let _ = fs::remove_dir_all(&self.folder);
    }
}
