//! Every setting: its variable, its default and its parser.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lamellae_core::backend::print_line;

use crate::{Error, Result};

/// The variable, default and meaning of each setting.
pub(crate) const SETTINGS: &[(&str, &str, &str)] = &[
    ("LAMELLAE_PES", "", "PEs that the program starts on this host; unset: one, or as the launcher says"),
    ("LAMELLAE_BACKEND", "", "the transport; unset: shared memory on one host, a network across hosts"),
    ("LAMELLAE_NODE_SHORTCUT", "on", "off sends traffic within a host through the network backend too"),
    ("LAMELLAE_ROUTING", "auto", "on or off: whether small messages cross between hosts by way of gateway PEs"),
    ("LAMELLAE_BIND", "auto", "on or off: whether our launcher gives each PE its own cores"),
    ("LAMELLAE_OFI_PROVIDER", "", "the libfabric provider; unset: the best one found"),
    ("LAMELLAE_OFI_DOMAIN", "", "the libfabric domain or interface; unset: the best one found"),
    ("LAMELLAE_ROFI_ARENA", "", "all the memory that a PE can share over ROFI; unset: half of the host's"),
    ("LAMELLAE_LINK_SECONDS", "60", "a host that does not answer over the network for this long counts as lost"),
    ("LAMELLAE_HEAP_SIZE", "1M", "the first pool of each heap for regions; more are added on demand"),
    ("LAMELLAE_WORKERS", "0", "threads that run handlers in parallel; 0: whichever thread is waiting"),
    ("LAMELLAE_QUEUE_SIZE", "512K", "each shared-memory message queue"),
    (
        "LAMELLAE_BACKLOG_LIMIT",
        "",
        "messages that handlers may queue; unset: a PE's share of a quarter of memory, or 256M",
    ),
    ("LAMELLAE_CONTEXT_LIMIT", "64", "explicit contexts that may be open at once"),
    ("LAMELLAE_GPU", "", "the GPU driver, cuda or hip; unset: the first that has a device"),
    ("LAMELLAE_GPU_DEVICE", "", "the GPU's number; unset: the PEs of a host take its devices in turn"),
    ("LAMELLAE_GPU_EVENTS", "400", "GPU copies that may be in flight"),
    ("LAMELLAE_GPU_STAGING", "8M", "pinned memory for GPU copies; as much again if they cross the network"),
    ("LAMELLAE_GPU_HDP_FLUSH", "on", "off skips the flush of an AMD device's host data path"),
    ("LAMELLAE_STALL_SECONDS", "60", "a wait this long is reported; 0: never"),
    ("LAMELLAE_DEADLOCK_SECONDS", "2", "a job that cannot go on is ended after this long; 0: never"),
    ("LAMELLAE_GRACE_SECONDS", "1", "our launcher kills the PEs this long after it has passed on SIGTERM or Ctrl-C"),
    ("LAMELLAE_STATS", "off", "1 or on prints what the job did to standard error at its end"),
    ("LAMELLAE_TRACE", "", "a file for the job's timeline, which Perfetto opens"),
    ("LAMELLAE_LOG", "warn", "what is printed to standard error: off, warn or info"),
];

const YEAR: Duration = Duration::from_secs(31_536_000);

/// A transport that the runtime can open by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// One PE, or threads of this process as PEs (feature `shmem`).
    Local,
    /// Processes on one host (feature `shmem`).
    Shmem,
    /// Any network that libfabric drives (feature `libfabric`).
    Libfabric,
    /// TCP through the ROFI library (feature `rofi`).
    Rofi,
    /// Any network that UCX drives (feature `ucx`).
    Ucx,
}

impl Backend {
    /// Each backend, with its name, its feature and whether that is on.
    pub(crate) const ALL: [(Self, &str, &str, bool); 5] = [
        (Self::Local, "local", "shmem", cfg!(feature = "shmem")),
        (Self::Shmem, "shmem", "shmem", cfg!(feature = "shmem")),
        (Self::Libfabric, "libfabric", "libfabric", cfg!(feature = "libfabric")),
        (Self::Rofi, "rofi", "rofi", cfg!(feature = "rofi")),
        (Self::Ucx, "ucx", "ucx", cfg!(feature = "ucx")),
    ];

    fn parse(text: &str) -> Result<Self, String> {
        let built: Vec<_> = Self::ALL.iter().filter(|entry| entry.3).map(|entry| entry.1).collect();
        let expected = format!("a backend in this build ({})", built.join(", "));
        match Self::ALL.iter().find(|entry| entry.1.eq_ignore_ascii_case(text)) {
            Some(&(backend, _, _, true)) => Ok(backend),
            Some((_, _, feature, _)) => Err(format!("{expected}; for this one, build with the `{feature}` feature")),
            None => Err(expected),
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::ALL[*self as usize].1)
    }
}

/// How much the runtime prints to standard error. It sends the same events to `tracing` whatever this says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum LogLevel {
    /// Nothing but the reason why a job failed.
    Off,
    /// Also stalls, leaks and unknown settings.
    Warn,
    /// Also how far the heaps grew, and how much each gateway routed.
    Info,
}

impl LogLevel {
    /// Reports `message`, which is of importance `level`, under this setting.
    pub(crate) fn log(self, level: Self, message: &str) {
        if level == Self::Warn {
            tracing::warn!("{message}")
        } else {
            tracing::info!("{message}")
        }
        if self >= level {
            print_line(&format!("lamellae: {message}"));
        }
    }
}

/// Values that the program chose, by variable. They win over the environment.
pub(crate) type Overrides = BTreeMap<&'static str, String>;

#[derive(Clone, Debug)]
#[cfg_attr(not(any(feature = "libfabric", feature = "rofi")), expect(dead_code))]
pub(crate) struct Ofi {
    pub(crate) provider: Option<String>,
    pub(crate) domain: Option<String>,
}

#[derive(Clone, Debug)]
#[cfg_attr(not(feature = "gpu"), expect(dead_code))]
pub(crate) struct GpuSettings {
    /// HIP, or else CUDA.
    pub(crate) hip: Option<bool>,
    pub(crate) device: Option<usize>,
    pub(crate) events: usize,
    pub(crate) staging: usize,
    pub(crate) hdp_flush: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) pes: Option<usize>,
    pub(crate) backend: Option<Backend>,
    pub(crate) node_shortcut: bool,
    /// `None` leaves it to the job's shape.
    pub(crate) routing: Option<bool>,
    pub(crate) ofi: Ofi,
    pub(crate) link_timeout: Duration,
    #[cfg_attr(not(feature = "rofi"), expect(dead_code))]
    pub(crate) rofi_arena: Option<usize>,
    pub(crate) heap_size: usize,
    pub(crate) workers: usize,
    #[cfg_attr(not(feature = "shmem"), expect(dead_code))]
    pub(crate) queue_size: usize,
    /// The windows of flow control are parts of this.
    pub(crate) backlog_limit: usize,
    /// Whether the program has set that.
    pub(crate) is_backlog_limited: bool,
    pub(crate) context_limit: usize,
    #[cfg_attr(not(feature = "gpu"), expect(dead_code))]
    pub(crate) gpu: GpuSettings,
    pub(crate) stall: Option<Duration>,
    pub(crate) deadlock: Option<Duration>,
    /// No other reading of the settings in this process has this number, so only PEs that are threads of one job share it.
    pub(crate) job: u64,
    pub(crate) launch: LaunchSettings,
    pub(crate) stats: bool,
    pub(crate) trace: Option<String>,
    pub(crate) log: LogLevel,
}

/// The text of a setting; `None` if it is unset or blank and has no default.
pub(crate) fn text(overrides: &Overrides, name: &str) -> Option<String> {
    let given = overrides.get(name).cloned().or_else(|| Some(std::env::var_os(name)?.to_string_lossy().into()));
    let default = SETTINGS.iter().find(|setting| setting.0 == name).map(|setting| setting.1.to_owned());
    [given, default].into_iter().flatten().map(|text| text.trim().to_owned()).find(|text| !text.is_empty())
}

fn optional<T>(all: &Overrides, name: &'static str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Option<T>> {
    let read = |value: String| parse(&value).map_err(|expected| Error::Setting { name, value, expected });
    text(all, name).map(read).transpose()
}

fn get<T>(all: &Overrides, name: &'static str, parse: impl Fn(&str) -> Result<T, String>) -> Result<T> {
    Ok(optional(all, name, parse)?.expect("the setting has a default"))
}

/// The only settings that `lamellae-run` reads. The PEs may have backends that it lacks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LaunchSettings {
    pub(crate) grace: Duration,
    /// `None` leaves it to the host's size and load.
    pub(crate) bind: Option<bool>,
    pub(crate) workers: usize,
}

impl LaunchSettings {
    pub(crate) fn read(overrides: &Overrides) -> Result<Self> {
        let grace = get(overrides, "LAMELLAE_GRACE_SECONDS", seconds)?.min(YEAR);
        let workers = get(overrides, "LAMELLAE_WORKERS", |text| number(text, 0, 1024))?;
        Ok(Self { grace, bind: get(overrides, "LAMELLAE_BIND", on_off_or_auto)?, workers })
    }
}

impl Settings {
    pub(crate) fn read(overrides: &Overrides) -> Result<Self> {
        static READINGS: AtomicU64 = AtomicU64::new(0);
        let launch = LaunchSettings::read(overrides)?;
        let levels = [("off", LogLevel::Off), ("warn", LogLevel::Warn), ("info", LogLevel::Info)];
        let backlog_limit = optional(overrides, "LAMELLAE_BACKLOG_LIMIT", |text| size(text, "64K", "1T"))?;
        Ok(Self {
            pes: optional(overrides, "LAMELLAE_PES", pe_count)?,
            backend: optional(overrides, "LAMELLAE_BACKEND", Backend::parse)?,
            node_shortcut: get(overrides, "LAMELLAE_NODE_SHORTCUT", |text| {
                choice(text, &[("on", true), ("off", false)])
            })?,
            routing: get(overrides, "LAMELLAE_ROUTING", on_off_or_auto)?,
            ofi: Ofi {
                provider: text(overrides, "LAMELLAE_OFI_PROVIDER"),
                domain: text(overrides, "LAMELLAE_OFI_DOMAIN"),
            },
            link_timeout: Duration::from_secs(get(overrides, "LAMELLAE_LINK_SECONDS", |text| {
                number(text, 1, YEAR.as_secs() as usize)
            })? as u64),
            rofi_arena: optional(overrides, "LAMELLAE_ROFI_ARENA", |text| size(text, "1M", "64T"))?,
            heap_size: get(overrides, "LAMELLAE_HEAP_SIZE", |text| size(text, "4K", "1T"))?,
            workers: launch.workers,
            queue_size: get(overrides, "LAMELLAE_QUEUE_SIZE", |text| size(text, "16K", "64M"))?,
            backlog_limit: backlog_limit.unwrap_or(256 << 20),
            is_backlog_limited: backlog_limit.is_some(),
            context_limit: get(overrides, "LAMELLAE_CONTEXT_LIMIT", |text| number(text, 0, 65_536))?,
            gpu: GpuSettings {
                hip: optional(overrides, "LAMELLAE_GPU", |text| choice(text, &[("cuda", false), ("hip", true)]))?,
                device: optional(overrides, "LAMELLAE_GPU_DEVICE", |text| number(text, 0, 1023))?,
                events: get(overrides, "LAMELLAE_GPU_EVENTS", |text| number(text, 2, 65_536))?,
                staging: get(overrides, "LAMELLAE_GPU_STAGING", |text| size(text, "64K", "1G"))?,
                hdp_flush: get(overrides, "LAMELLAE_GPU_HDP_FLUSH", |text| {
                    choice(text, &[("on", true), ("off", false)])
                })?,
            },
            stall: Some(get(overrides, "LAMELLAE_STALL_SECONDS", seconds)?).filter(|time| !time.is_zero()),
            deadlock: Some(get(overrides, "LAMELLAE_DEADLOCK_SECONDS", seconds)?.min(YEAR))
                .filter(|time| !time.is_zero()),
            job: READINGS.fetch_add(1, Relaxed),
            launch,
            stats: get(overrides, "LAMELLAE_STATS", |text| {
                choice(text, &[("1", true), ("on", true), ("0", false), ("off", false)])
            })?,
            trace: optional(overrides, "LAMELLAE_TRACE", path)?,
            log: get(overrides, "LAMELLAE_LOG", |text| choice(text, &levels))?,
        })
    }

    /// Warns of each `LAMELLAE_` variable that is not a setting.
    pub(crate) fn warn_of_unknown_variables(&self) {
        let names = std::env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
        for name in names.filter(|name| name.starts_with("LAMELLAE_")) {
            let nearest = SETTINGS.iter().map(|setting| (edit_distance(&name, setting.0), setting.0)).min();
            if let Some((1.., nearest)) = nearest {
                self.log.log(LogLevel::Warn, &format!("{name} is not a setting; did you mean {nearest}?"));
            }
        }
    }
}

pub(crate) fn pe_count(text: &str) -> Result<usize, String> {
    number(text, 1, 4096)
}

fn number(text: &str, low: usize, high: usize) -> Result<usize, String> {
    let value = text.parse().ok().filter(|value| (low..=high).contains(value));
    value.ok_or_else(|| format!("a whole number from {low} to {high}"))
}

fn seconds(text: &str) -> Result<Duration, String> {
    let time = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.ok_or_else(|| "a number of seconds, such as 60 or 0.5".into())
}

fn path(text: &str) -> Result<String, String> {
    if text.contains(char::REPLACEMENT_CHARACTER) { Err("a path in UTF-8".into()) } else { Ok(text.into()) }
}

fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|choice| choice.1);
    found.ok_or_else(|| format!("one of {}", choices.iter().map(|choice| choice.0).collect::<Vec<_>>().join(", ")))
}

fn on_off_or_auto(text: &str) -> Result<Option<bool>, String> {
    choice(text, &[("on", Some(true)), ("off", Some(false)), ("auto", None)])
}

fn size(text: &str, low: &str, high: &str) -> Result<usize, String> {
    fn bytes(text: &str) -> Option<usize> {
        let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
        let unit = unit.trim().to_ascii_uppercase();
        let prefix = unit.strip_suffix("IB").or(unit.strip_suffix('B')).unwrap_or(&unit);
        let power = ["", "K", "M", "G", "T"].iter().position(|known| *known == prefix)?;
        digits.parse::<usize>().ok()?.checked_mul(1 << (10 * power))
    }
    let value = bytes(text).filter(|&value| (bytes(low)..=bytes(high)).contains(&Some(value)));
    value.ok_or_else(|| format!("a whole number of bytes from {low} to {high}, with K, M, G or T for powers of 1024"))
}

fn edit_distance(a: &str, b: &str) -> usize {
    let mut row: Vec<_> = (0..=b.len()).collect();
    for (i, x) in a.bytes().enumerate() {
        let mut diagonal = std::mem::replace(&mut row[0], i + 1);
        for (j, y) in b.bytes().enumerate() {
            let best = (diagonal + usize::from(x != y)).min(row[j] + 1).min(row[j + 1] + 1);
            diagonal = std::mem::replace(&mut row[j + 1], best);
        }
    }
    row[b.len()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for text in ["2097152", "2048K", "2m", "2 MiB", "2MB"] {
            assert_eq!(size(text, "4K", "1T"), Ok(2 << 20), "{text}");
        }
        for text in ["", "M", "-1", "1.5G", "2X", "1", "2T", "99999999999999999999", "18446744073709551615K"] {
            assert!(size(text, "4K", "1T").is_err(), "{text}");
        }
    }

    #[test]
    fn damaged_values_are_accepted_or_named() {
        lamellae_core::fuzz::fuzz(&["1", "64K", "2 MiB", "0.5", "1e9", "off", "shmem", "hip"], 300, |input| {
            let value = String::from_utf8_lossy(input);
            assert!(edit_distance(&value, "LAMELLAE_PES") <= value.len().max(12));
            for &(name, ..) in SETTINGS {
                match Settings::read(&Overrides::from([(name, value.to_string())])) {
                    Ok(settings) => assert!(settings.heap_size >= 4096 && settings.pes != Some(0)),
                    Err(error) => assert!(matches!(error, Error::Setting { name: named, .. } if named == name)),
                }
            }
        });
    }

    #[test]
    fn a_bad_value_names_its_variable() {
        for (name, ..) in
            SETTINGS.iter().filter(|setting| !setting.0.contains("_OFI_") && setting.0 != "LAMELLAE_TRACE")
        {
            let error = Settings::read(&Overrides::from([(*name, "-1x".into())])).unwrap_err().to_string();
            assert!(error.starts_with(&format!("{name} is \"-1x\", but must be ")), "{error}");
        }
    }
}
