//! Formats that are not read. Many have lines of numbers that would pass for edges.

/// A format's name, the suffixes of its files, and what its first lines can start with, in lower case and without spaces.
const FORMATS: [(&str, &[&str], &[&str]); 16] = [
    ("GraphML, GEXF or other XML", &["graphml", "gexf", "xgmml"], &["<?xml", "<graphml", "<gexf"]),
    ("GML", &["gml"], &["graph[", "creator\"", "node["]),
    ("Graphviz's DOT", &["dot", "gv"], &["digraph", "strictgraph", "strictdigraph", "graph{", "graphg{"]),
    ("Pajek's", &["paj"], &["*vertices", "*network"]),
    ("JSON", &["json"], &["{", "[{", "[["]),
    ("Ligra's", &[], &["adjacencygraph", "weightedadjacencygraph"]),
    ("UCINET's DL", &["dl"], &["dln=", "dl,n=", "dlnr="]),
    ("LEDA's", &["gw", "lgr"], &["leda.graph"]),
    ("graph6 or sparse6", &["g6", "s6", "d6"], &[">>graph6", ">>sparse6", ">>digraph6"]),
    ("GDF", &["gdf"], &["nodedef>"]),
    ("TGF", &["tgf"], &[]),
    ("an adjacency list's", &["adjlist", "adj", "lgl"], &[]),
    ("Harwell-Boeing or Rutherford-Boeing", &["hb", "rb", "rua", "rsa", "psa", "pua"], &[]),
    ("hMETIS's, for hypergraphs", &["hgr"], &[]),
    ("Scotch's", &["grf"], &[]),
    ("DIMACS's, for formulas", &["cnf"], &["pcnf", "pwcnf"]),
];

pub(super) fn by_suffix(suffix: &str) -> Option<&'static str> {
    FORMATS.iter().find(|format| format.1.contains(&suffix)).map(|format| format.0)
}

pub(super) fn by_words(words: &[&str]) -> Option<&'static str> {
    let line = words.concat();
    FORMATS.iter().find(|format| format.2.iter().any(|start| line.starts_with(start))).map(|format| format.0)
}

pub(super) fn refusal(format: &str) -> String {
    format!("its format is {format}, which is not read; convert it to an edge list or to Matrix Market")
}
