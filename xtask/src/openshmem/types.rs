//! The specification's lists of types.

/// A type that routines are defined for, or a size.
#[derive(Clone, Copy, PartialEq)]
pub struct Type {
    /// What a routine's name has for it.
    pub name: &'static str,
    pub c: &'static str,
    pub size: usize,
    /// The name of the type that this is another name for on 64-bit Linux, or its own.
    pub basic: &'static str,
    pub class: Class,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    Signed,
    Unsigned,
    /// Plain `char`, whose sign depends on the CPU.
    Char,
    Real,
    Complex,
    Bytes,
}

const KNOWN: &[(&str, &str, usize, &str, Class)] = &[
    ("float", "float", 4, "float", Class::Real),
    ("double", "double", 8, "double", Class::Real),
    ("longdouble", "long double", 16, "longdouble", Class::Real),
    ("complexf", "float _Complex", 8, "complexf", Class::Complex),
    ("complexd", "double _Complex", 16, "complexd", Class::Complex),
    ("char", "char", 1, "char", Class::Char),
    ("schar", "signed char", 1, "schar", Class::Signed),
    ("short", "short", 2, "short", Class::Signed),
    ("int", "int", 4, "int", Class::Signed),
    ("long", "long", 8, "long", Class::Signed),
    ("longlong", "long long", 8, "longlong", Class::Signed),
    ("uchar", "unsigned char", 1, "uchar", Class::Unsigned),
    ("ushort", "unsigned short", 2, "ushort", Class::Unsigned),
    ("uint", "unsigned int", 4, "uint", Class::Unsigned),
    ("ulong", "unsigned long", 8, "ulong", Class::Unsigned),
    ("ulonglong", "unsigned long long", 8, "ulonglong", Class::Unsigned),
    ("int8", "int8_t", 1, "schar", Class::Signed),
    ("int16", "int16_t", 2, "short", Class::Signed),
    ("int32", "int32_t", 4, "int", Class::Signed),
    ("int64", "int64_t", 8, "long", Class::Signed),
    ("uint8", "uint8_t", 1, "uchar", Class::Unsigned),
    ("uint16", "uint16_t", 2, "ushort", Class::Unsigned),
    ("uint32", "uint32_t", 4, "uint", Class::Unsigned),
    ("uint64", "uint64_t", 8, "ulong", Class::Unsigned),
    ("size", "size_t", 8, "ulong", Class::Unsigned),
    ("ptrdiff", "ptrdiff_t", 8, "long", Class::Signed),
    ("8", "void", 1, "8", Class::Bytes),
    ("16", "void", 2, "16", Class::Bytes),
    ("32", "void", 4, "32", Class::Bytes),
    ("64", "void", 8, "64", Class::Bytes),
    ("128", "void", 16, "128", Class::Bytes),
    ("mem", "void", 1, "mem", Class::Bytes),
    ("none", "void", 8, "none", Class::Signed),
];

/// The types that `lists` name.
pub fn named(lists: &[&str]) -> Vec<Type> {
    let find = |name: &str| KNOWN.iter().find(|known| known.0 == name).unwrap_or_else(|| panic!("{name} is no type"));
    let all = lists.iter().flat_map(|list| list.split(' ')).map(find);
    all.map(|&(name, c, size, basic, class)| Type { name, c, size, basic, class }).collect()
}

pub const BITWISE_AMO: &str = "uint ulong ulonglong int32 int64 uint32 uint64";
pub const AMO: &[&str] = &["int long longlong size ptrdiff", BITWISE_AMO];
pub const EXTENDED_AMO: &[&str] = &["float double", AMO[0], AMO[1]];
pub const WAIT: &[&str] = &["short ushort", AMO[0], AMO[1]];

pub const BITWISE_REDUCE: &str =
    "uchar ushort uint ulong ulonglong int8 int16 int32 int64 uint8 uint16 uint32 uint64 size";
/// Those that fit in a word.
pub const WORDS: &[&str] = &["float double char schar short int long longlong ptrdiff", BITWISE_REDUCE];
pub const RMA: &[&str] = &[WORDS[0], WORDS[1], "longdouble"];
pub const ARITHMETIC: &[&str] = &[RMA[0], RMA[1], RMA[2], "complexf complexd"];

pub const OLD_BITWISE_REDUCE: &str = "short int long longlong";
pub const OLD_ORDERED: &[&str] = &[OLD_BITWISE_REDUCE, "float double longdouble"];
pub const OLD_ARITHMETIC: &[&str] = &[OLD_ORDERED[0], OLD_ORDERED[1], "complexf complexd"];

pub const SIZES: &str = "8 16 32 64 128";
