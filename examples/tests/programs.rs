//! The example programs, run as users run them.

#[path = "programs/data.rs"]
mod data;
#[path = "programs/graphs.rs"]
mod graphs;
#[path = "../../runtime/tests/suite/launcher.rs"]
mod launcher;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use launcher::{Finished, pe_counts};

const WORDCOUNT: &str = env!("CARGO_BIN_EXE_wordcount");

fn run(program: &str, pes: usize, arguments: &[&str], input: &[u8]) -> Finished {
    let (launcher, program) = (std::env::var("TEST_LAUNCHER").unwrap_or_else(|_| "self".into()), Path::new(program));
    let mut command = launcher::command(&launcher, program.parent().unwrap(), pes, program);
    // Some programs write files where they run, and emulated hosts can write nowhere else.
    launcher::finish(command.args(arguments).current_dir(env!("CARGO_TARGET_TMPDIR")).spawn().unwrap(), input)
}

fn save(name: &str, bytes: &[u8]) -> PathBuf {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{}-{name}", std::process::id()));
    std::fs::write(&path, bytes).unwrap();
    path
}

/// What `wordcount` should print, worked out plainly.
fn expected(texts: &[&[u8]]) -> String {
    let mut counts = BTreeMap::<&[u8], usize>::new();
    for text in texts {
        let words = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text).split(|byte| b" \t\r\n\x0c".contains(byte));
        words.filter(|word| !word.is_empty()).for_each(|word| *counts.entry(word).or_default() += 1);
    }
    let mut ranked = Vec::from_iter(&counts);
    ranked.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    let top: String =
        ranked.iter().take(10).map(|(word, count)| format!("{count} {}\n", String::from_utf8_lossy(word))).collect();
    format!("words {}\ndistinct {}\n{top}", counts.values().sum::<usize>(), counts.len())
}

/// These run under every launcher and backend.
mod launched {
    use super::*;

    #[test]
    fn every_form_of_the_whole_programs_gives_one_answer() {
        let pes = pe_counts().into_iter().take(3).max().unwrap();
        let job = run(env!("CARGO_BIN_EXE_programs"), pes, &["--scale", "1000", "all"], b"");
        assert!(
            job.status.success() && job.stdout.lines().filter(|line| line.contains(" serial ")).count() == 21,
            "{job:?}"
        );
    }

    #[test]
    fn wordcount_is_the_same_for_any_pe_count() {
        let mut random = fastrand::Rng::with_seed(1);
        let prose: Vec<_> = (0..60_000).map(|_| b"aabbc\xff\x0b  \t\r\n\x0c"[random.usize(..13)]).collect();
        let long_word = vec![b'w'; 200_000];
        let sets: [&[&[u8]]; 2] = [
            &[&prose, &long_word],
            &[
                b"",
                b"\xef\xbb\xbf",
                b"\xef\xbb\xbfa b",
                b"\xef\xbb\xbf\na",
                b"\xef\xbb b",
                b"z",
                b" y \xef\xbb\xbfx\r\n",
                b"abcdef gh",
            ],
        ];
        for texts in sets {
            let paths: Vec<_> =
                texts.iter().enumerate().map(|(index, text)| save(&format!("{index}.txt"), text)).collect();
            for pes in pe_counts() {
                let job =
                    run(WORDCOUNT, pes, &paths.iter().map(|path| path.to_str().unwrap()).collect::<Vec<_>>(), b"");
                assert_eq!(job.stdout, expected(texts), "{pes} PEs: {}", job.stderr);
            }
            paths.iter().for_each(|path| std::fs::remove_file(path).unwrap());
        }
    }

    #[test]
    fn randperm_gives_a_permutation() {
        for (pes, len) in pe_counts().into_iter().flat_map(|pes| [(pes, pes - 1), (pes, 20), (pes, 3000)]) {
            let job = run(env!("CARGO_BIN_EXE_randperm"), pes, &[&len.to_string(), "1"], b"");
            assert!(job.stdout.ends_with(&format!("\nis a permutation of 0..{len}\n")), "{job:?}");
            let first: Vec<usize> = job.stdout.lines().next().unwrap().split(' ').flat_map(str::parse).collect();
            assert_eq!(BTreeSet::from_iter(first.iter().filter(|&&number| number < len)).len(), len.min(20));
            assert!(len < 20 || !first.is_sorted());
        }
    }

    #[test]
    fn bfs_matches_a_serial_search_and_validates_its_tree() {
        let edges = graphs::sample();
        let file = save("graph.txt", graphs::list(&edges, " ", "\n").as_bytes());
        let mut searches = BTreeSet::new();
        for pes in pe_counts() {
            let job = run(graphs::BFS, pes, &[file.to_str().unwrap(), "--root", &edges[0][0].to_string()], b"");
            assert_eq!(job.stdout, graphs::expected(&edges, edges[0][0]), "{pes} PEs: {}", job.stderr);
            let job = run(graphs::BFS, pes, &["--rmat", "10"], b"");
            let (search, _) = job.stdout.split_once("edges_per_second ").unwrap_or_else(|| panic!("{job:?}"));
            assert!(search.contains("\nlevel 2 ") && search.contains("\nvalidated 16"), "{search}");
            searches.insert(search.to_owned());
        }
        assert_eq!(searches.len(), 1);
        std::fs::remove_file(file).unwrap();
    }

    #[test]
    fn stencil_matches_its_serial_run() {
        for pes in pe_counts() {
            let job = run(env!("CARGO_BIN_EXE_stencil"), pes, &["37", "30"], b"");
            assert!(job.stdout.ends_with("hottest 14.285713\nmatches the serial run\n"), "{job:?}");
            let job = run(env!("CARGO_BIN_EXE_stencil"), pes, &["7", "5", "3"], b"");
            assert!(job.stdout.ends_with("hottest 14.154816\nmatches the serial run\n"), "{job:?}");
        }
    }

    #[test]
    fn the_soak_holds() {
        for pes in pe_counts() {
            let job = run(env!("CARGO_BIN_EXE_bench"), pes, &["soak", "1"], b"");
            assert!(
                job.status.success() && job.stdout.starts_with("soak ") && !job.stdout.contains(" 0 rounds"),
                "{job:?}"
            );
        }
    }

    #[test]
    fn every_kernel_gets_its_answer_right() {
        let job = run(env!("CARGO_BIN_EXE_bench"), pe_counts()[0].max(2), &["--scale", "1000", "all"], b"");
        let values = job.stdout.lines().filter_map(|line| line.split(' ').nth(1)?.parse::<f64>().ok());
        assert!(job.status.success() && values.count() == 23, "{job:?}");
    }
}

#[test]
fn wordcount_gives_known_counts_from_a_pipe() {
    let job = run(WORDCOUNT, 3, &["/dev/stdin"], b"\xef\xbb\xbfto be or\r\nnot to be");
    assert_eq!(job.stdout, "words 6\ndistinct 4\n2 be\n2 to\n1 not\n1 or\n");
}

#[test]
fn wordcount_gives_one_error_for_a_bad_file() {
    for pes in [1, 4] {
        for (arguments, words) in
            [(&["missing.txt"][..], "missing.txt: No such file"), (&["/"], "/: Is a directory"), (&[], "FILE...")]
        {
            let job = run(WORDCOUNT, pes, arguments, b"");
            assert!(
                job.status.code() == Some(1) && job.stdout.is_empty() && job.stderr.matches(words).count() == 1,
                "{job:?}"
            );
        }
    }
}

#[test]
fn the_serial_programs_print_what_the_parallel_ones_do() {
    let serial = |arguments: [&str; 2]| {
        let output = std::process::Command::new(env!("CARGO_BIN_EXE_serial")).args(arguments).output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    let text = [b"\xef\xbb\xbf", &b"a bb\r\nccc\ta ".repeat(20_000)[..], b"end"].concat();
    let path = save("serial.txt", &text);
    assert_eq!(serial(["wordcount", path.to_str().unwrap()]), expected(&[&text]));
    std::fs::remove_file(path).unwrap();
    let [alone, together] = [serial(["bfs", "10"]), run(graphs::BFS, 2, &["--rmat", "10"], b"").stdout];
    assert_eq!(alone.split_once("edges_per").unwrap().0, together.split_once("edges_per").unwrap().0);
}

#[test]
fn bench_sweeps_sizes_and_reports_memory() {
    let job = run(env!("CARGO_BIN_EXE_bench"), 2, &["--scale", "1000", "--times", "1", "sweep"], b"");
    assert!(job.stdout.lines().count() == 45 && job.stdout.contains("\nam_16777216 "), "{job:?}");
    assert!(job.stdout.lines().last().unwrap().starts_with("memory "));
}

#[test]
fn bench_times_start_up_and_refuses_unknown_kernels() {
    assert!(run(env!("CARGO_BIN_EXE_bench"), 2, &["startup"], b"").stdout.starts_with("startup "));
    assert!(run(env!("CARGO_BIN_EXE_bench"), 2, &["put9"], b"").stderr.contains("no kernel `put9`"));
}
