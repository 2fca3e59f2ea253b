//! The files that `bfs` reads, and those that it refuses.

use std::collections::BTreeSet;
use std::io::Write;

use crate::launcher::Finished;
use crate::{run, save};

pub const BFS: &str = env!("CARGO_BIN_EXE_bfs");

/// Sparse ids, several components, repeated edges and self-loops.
pub fn sample() -> Vec<[u64; 2]> {
    let mut random = fastrand::Rng::with_seed(2);
    let ids: Vec<_> = (0..300).map(|_| random.u64(..)).chain([0, u64::MAX]).collect();
    let edges: Vec<_> = (0..330).map(|_| [(); 2].map(|()| ids[random.usize(..ids.len())])).collect();
    [&[[u64::MAX, 0], [0, ids[0]], [ids[1], 0], [0, 0], [7, 7]], &edges[..], &edges[..9]].concat()
}

pub fn list(edges: &[[u64; 2]], separator: &str, ending: &str) -> String {
    edges.iter().map(|[from, to]| format!("{from}{separator}{to}{ending}")).collect()
}

/// What `bfs` should print, worked out plainly.
pub fn expected(edges: &[[u64; 2]], root: u64) -> String {
    let (mut seen, mut level, mut levels) = (BTreeSet::from([root]), vec![root], Vec::new());
    while !level.is_empty() {
        levels.push(format!("level {} {}\n", levels.len(), level.len()));
        let arcs = edges.iter().flat_map(|&[a, b]| [[a, b], [b, a]]).filter(|[from, _]| level.contains(from));
        level = arcs.map(|[_, to]| to).filter(|&to| seen.insert(to)).collect();
    }
    format!("reached {}\ndepth {}\n{}", seen.len(), levels.len() - 1, levels.concat())
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn search(name: &str, bytes: &[u8], pes: usize, root: u64) -> Finished {
    let path = save(name, bytes);
    let job = run(BFS, pes, &[path.to_str().unwrap(), "--root", &root.to_string()], b"");
    std::fs::remove_file(path).unwrap();
    job
}

#[test]
fn bfs_reads_edge_lists_however_they_were_saved() {
    let edges = sample();
    let (plain, answer) = (list(&edges, " ", "\n"), expected(&edges, u64::MAX));
    assert!(answer.contains("level 6 "));
    let indexed: String =
        edges.iter().enumerate().map(|(at, [from, to])| format!("{at},\"a, b\",{to},{from}\n")).collect();
    let texts = [
        format!("# Nodes: 302\n% more\n\n# FromNodeId\tToNodeId\n{}", list(&edges, "\t", "\n\n# between\n")),
        format!("\u{feff}{}", list(&edges, ",", "\r\n").trim_end()),
        format!("\u{feff}Friends\r\n;;\r\nfrom;to;weight\r\n{}", list(&edges, ";", ";0,5\r\n")),
        format!("\"a\",\"b\"\r{}", list(&edges, " , ", ",x y\r")),
        format!(",label,Target,Source\n{indexed}"),
        format!(",node1,node2\n{}", indexed.replace("\"a, b\",", "")),
        format!("\"V1\" \"V2\"\n{}", plain.lines().map(|line| format!("\"4\" {line}\n")).collect::<String>()),
        format!("\t\t{plain}"),
    ];
    let mut files = Vec::from(texts.clone().map(String::into_bytes));
    files.push(gzip(texts[2].as_bytes()));
    files.push([gzip(&plain.as_bytes()[..1001]), gzip(&plain.as_bytes()[1001..])].concat());
    files.push(texts[2].encode_utf16().flat_map(u16::to_le_bytes).collect());
    for (number, bytes) in files.iter().enumerate() {
        for pes in [1, 3] {
            let job = search("saved", bytes, pes, u64::MAX);
            assert_eq!(job.stdout, answer, "file {number} on {pes} PEs: {}", job.stderr);
        }
    }
    assert_eq!(run(BFS, 3, &["/dev/stdin", "--root", "7"], &gzip(plain.as_bytes())).stdout, expected(&edges, 7));
    // With more PEs than lines, every byte is some PE's first.
    assert_eq!(search("short", b"1 2\r\n2 3\r\n", 8, 1).stdout, expected(&[[1, 2], [2, 3]], 1));
}

/// PEs divide a plain file by its bytes, which must not show in the answer or in the error.
#[test]
fn bfs_treats_a_damaged_file_alike_on_any_number_of_pes() {
    let (plain, mut random) =
        (format!("from,to\r\n{}", list(&sample()[..40], ",", "\r\n")), fastrand::Rng::with_seed(3));
    let wide = Vec::from_iter(format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes));
    let files = [plain.as_bytes(), plain.as_bytes(), &gzip(plain.as_bytes()), &wide];
    for mut bytes in files.iter().cycle().take(20).map(|file| file.to_vec()) {
        for _ in 0..2 {
            let at = random.usize(..bytes.len());
            bytes[at] = *random.choice(b"\r\n\0\xff#, 7").unwrap();
        }
        let [one, three] = [1, 3].map(|pes| {
            let Finished { status, stdout, stderr } = search("damaged", &bytes, pes, 0);
            assert!(matches!(status.code(), Some(0 | 1)), "{status}: {stderr}");
            (status, stdout, stderr.split_once("damaged").map(|(_, cause)| cause.to_owned()))
        });
        assert_eq!(one, three, "{}", bytes.escape_ascii());
    }
}

#[test]
fn bfs_reads_matrix_market_files() {
    let text = b"%%MatrixMarket matrix coordinate real symmetric\n% note\n\n5 5 3\n2 1 0.5\n3 2 -1e3\n4 4 1\n";
    for bytes in [text.to_vec(), gzip(text)] {
        assert_eq!(search("matrix", &bytes, 3, 3).stdout, "reached 3\ndepth 2\nlevel 0 1\nlevel 1 1\nlevel 2 1\n");
        assert_eq!(search("matrix", &bytes, 2, 5).stdout, "reached 1\ndepth 0\nlevel 0 1\n");
    }
}

#[test]
fn bfs_names_the_first_malformed_line_once() {
    let good = list(&sample(), " ", "\r\n");
    let damaged = format!("# note\na b\n{good}1 x\n{good}3\n");
    let (line, matrix) =
        (format!("bad:{}: \"x\"", sample().len() + 3), "%%MatrixMarket matrix coordinate pattern general\n");
    let cases = [
        (damaged.clone().into_bytes(), &line[..]),
        (gzip(damaged.as_bytes()), &line),
        (gzip(good.as_bytes())[..500].to_vec(), "bad: "),
        (b"1 x\n1 2\n".to_vec(), "bad:1: \"x\""),
        (b"ann bo\nbo cy\n".to_vec(), "bad:2: expected two vertex ids"),
        (b"2 3\n".to_vec(), "no vertex 1"),
        (Vec::new(), "no vertex 1"),
        (format!("{matrix}3 3 2\n1 2\n").into_bytes(), "bad:2: the matrix declares 2 entries but has 1"),
        (format!("{matrix}3 3 2\n1 2\n0 1\n").into_bytes(), "bad:4: 0 is outside"),
        (format!("{matrix}3 4 0\n").into_bytes(), "bad:2: a 3 by 4"),
        (b"%%MatrixMarket matrix array real general\n1 1\n1\n".to_vec(), "bad:1: only"),
    ];
    for (bytes, words) in cases {
        let job = search("bad", &bytes, 3, 1);
        assert!(
            job.status.code() == Some(1) && job.stdout.is_empty() && job.stderr.matches(words).count() == 1,
            "{job:?}"
        );
    }
}

#[test]
fn bfs_reads_metis_konect_and_dimacs() {
    let (clique, path) =
        ("reached 4\ndepth 1\nlevel 0 1\nlevel 1 3\n", "reached 3\ndepth 2\nlevel 0 1\nlevel 1 1\nlevel 2 1\n");
    for (name, text, answer) in [
        ("k4.graph", "4 6\n2 3 4\n1 3 4\n1 2 4\n1 2 3\n", clique),
        ("weights.graph", "% a\r\n5 2 011 2\r\n9 9 3 7\r\n% b\r\n9 9\r\n9 9 1 7 5 8\r\n%\r\n9 9\r\n9 9 3 8\r\n", path),
        ("blank.metis", "5 2\n3\n\n1 5\n\n3\n\n\n", path),
        ("out.two", "% bip unweighted\n1 1\n2 1\n", path),
        ("out.one", "% sym unweighted\n% 2 3 3\n1 2\n2 3\n", path),
        ("road.gr", "c 9 9\nc\np sp 5 2\nc 1 4\na 1 2 4\na 2 3 5\n", path),
        ("colours.col", "p edge 4 2\nn 1 4\ne 1 2\ne 2 3\n", path),
        ("numpy.csv", "# weight,source,target\n9,1,2\n8,2,3\n", path),
        ("printed.txt", "   src  dst\n0    1    2\n1    2    3\n", path),
        ("twice.csv", ",Unnamed: 0,a,b\n0,0,1,2\n1,1,2,3\n", path),
        ("numbered.csv", ",0,1\n0,1,2\n1,2,3\n", path),
        ("table.csv", "id,source_id,target_id\n100,1,2\n101,2,3\n", path),
        ("width.gr", "p tw 4 2\n1 2\n2 3\n", path),
    ] {
        for pes in [1, 5] {
            let job = search(name, text.as_bytes(), pes, 1);
            assert_eq!(job.stdout, answer, "{name} on {pes} PEs: {}", job.stderr);
        }
        assert_eq!(search(&format!("{name}.gz"), &gzip(text.as_bytes()), 2, 1).stdout, answer, "{name}");
    }
}

#[test]
fn bfs_refuses_other_formats_by_name() {
    for (name, text, words) in [
        ("k4", "4 6\n2 3 4\n1 3 4\n1 2 4\n1 2 3\n", "METIS"),
        ("weighted", "3 3 1\n2 7 3 9\n1 7 3 8\n1 9 2 8\n", "METIS"),
        ("list.graph", "1 2\n2 3\n", "edge list"),
        ("short.graph", "4 6\n2 3 4\n1 3 4\n", "is it whole?"),
        ("short.gr", "p sp 3 2\na 1 2 1\n", "declares 2"),
        ("net", "*Vertices 2\n1 \"a\"\n2 \"b\"\n*Edges\n1 2\n", "Pajek"),
        ("net", "graph [\n node [ id 1 ]\n]\n", "GML"),
        ("net", "digraph {\n1 -> 2\n}\n", "DOT"),
        ("net", "<?xml version=\"1.0\"?>\n", "GraphML"),
        ("net", "AdjacencyGraph\n2\n1\n", "Ligra"),
        ("net", "c x\np cnf 2 1\n1 2 0\n", "formulas"),
        ("net.adjlist", "1 2 3\n2 4\n", "adjacency list"),
    ] {
        let job = search(name, text.as_bytes(), 2, 1);
        assert!(job.status.code() == Some(1) && job.stderr.matches(words).count() == 1, "{text}: {job:?}");
    }
}
