//! `wordcount` on text as people save it, and `kmer`, `pagerank` and `sort`.

use std::process::Command;

use crate::graphs::gzip;
use crate::{WORDCOUNT, run, save};

fn output(program: &str, pes: usize, before: &[&str], name: &str, bytes: &[u8]) -> String {
    let path = save(name, bytes);
    let job = run(program, pes, &[before, &[path.to_str().unwrap()]].concat(), b"");
    std::fs::remove_file(path).unwrap();
    job.stdout + &job.stderr
}

#[test]
fn wordcount_reads_packed_and_wide_text_and_parts_words_at_any_space() {
    let text = "\u{feff}né\u{a0}à\u{2003}né\r\nà né";
    let wide = Vec::from_iter(text.encode_utf16().flat_map(u16::to_be_bytes));
    for bytes in [text.as_bytes(), &gzip(text.as_bytes()), &wide, &gzip(&wide)] {
        assert_eq!(output(WORDCOUNT, 3, &[], "saved.txt", bytes), "words 5\ndistinct 2\n3 né\n2 à\n");
    }
}

#[test]
fn kmer_counts_across_lines_but_not_across_records() {
    let kmer = |pes, text: &[u8]| output(env!("CARGO_BIN_EXE_kmer"), pes, &["3"], "reads.fa", text);
    for pes in [1, 4] {
        assert_eq!(
            kmer(pes, b"\n>ACGT one\r\nACg\r\ntACNGT\r\n>two\nT\nACG"),
            "kmers 6\ndistinct 4\n2 ACG\n2 TAC\n1 CGT\n1 GTA\n"
        );
        assert!(kmer(pes, b"@read\nACGT\n+\n>III\n").contains("reads.fa:1: a FASTA record starts"));
    }
}

#[test]
fn pagerank_gives_the_exact_ranks_of_small_graphs() {
    let rank = |pes, name, text: &[u8]| output(env!("CARGO_BIN_EXE_pagerank"), pes, &[], name, text);
    for pes in [1, 3] {
        // The ranks are 20/57 and 37/57; and 19/74 for the ends of a path.
        assert_eq!(rank(pes, "arc", b"5 99999999999\n"), "vertices 2\narcs 1\n0.64912281 99999999999\n0.35087719 5\n");
        let path = "vertices 3\narcs 4\n0.48648649 2\n0.25675676 1\n0.25675676 3\n";
        assert_eq!(rank(pes, "path.graph", b"3 2\n2\n1 3\n2\n"), path);
        assert_eq!(rank(pes, "empty", b""), "vertices 0\narcs 0\n");
    }
}

#[test]
#[ignore = "it needs NumPy"]
fn sort_agrees_with_numpy() {
    let path = save("sort.npy", b"");
    let (path, python) = (path.to_str().unwrap(), |script: String| {
        assert!(Command::new("/usr/bin/python3").args(["-c", &script]).status().unwrap().success(), "{script}");
    });
    for numbers in [
        "np.array([3, np.nan, -np.inf, -np.nan, 0.5] * 999, '>f4')",
        "(np.arange(600).reshape(20, 30) * 7919).astype('i2').T",
        "np.zeros(0, 'u8')",
    ] {
        python(format!("import numpy as np; np.save('{path}', {numbers})"));
        let job = run(env!("CARGO_BIN_EXE_sort"), 3, &[path, path], b"");
        assert!(job.status.success(), "{job:?}");
        python(format!(
            "import numpy as np; np.testing.assert_array_equal(np.load('{path}'), np.sort({numbers}, axis=None))"
        ));
    }
    std::fs::remove_file(path).unwrap();
}
