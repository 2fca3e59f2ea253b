//! Tables of C functions that are looked up at run time, and checking them against a vendor's header.

use libloading::Library;

/// The first of `names` that loads. A driver starts threads of its own, so the caller must never unload it.
pub(super) fn open(names: &[&str]) -> Option<Library> {
    // SAFETY: the drivers' initialisers are sound.
    names.iter().find_map(|name| unsafe { Library::new(*name) }.ok())
}

/// Defines constants and a `Table` of functions, under the header's names. A function returns an error code unless it
/// says otherwise. One that is `optional` and missing from the library returns `NOT_SUPPORTED`.
macro_rules! table {
    (
        $(const $constant:ident = $value:expr;)*
        $(fn $name:ident($($ty:ty),*) $(-> $output:ty)?;)*
        $(optional fn $newer:ident($($newer_ty:ty),*);)*
    ) => {
        $(pub(super) const $constant: c_uint = $value;)*

        pub(super) struct Table {
            $(pub(super) $name: unsafe extern "C" fn($($ty),*) -> table!(@output $($output)?),)*
            $(pub(super) $newer: unsafe extern "C" fn($($newer_ty),*) -> c_uint,)*
        }

        impl Table {
            /// Fails with the name of a function that is missing.
            pub(super) fn load(library: &'static libloading::Library) -> Result<Self, &'static str> {
                $(unsafe extern "C" fn $newer($(_: $newer_ty),*) -> c_uint {
                    Status::NOT_SUPPORTED
                })*
                // SAFETY: each has the type that the header declares, and the library is never unloaded.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name)).map_err(|_| stringify!($name))?,)*
                        $($newer: library.get(stringify!($newer)).map_or($newer as _, |found| *found),)*
                    })
                }
            }
        }

        #[cfg(test)]
        const CONSTANTS: &[(&str, c_uint)] = &[$((stringify!($constant), $constant)),*];

        #[cfg(test)]
        const FUNCTIONS: &[$crate::driver::table::check::Function] = &[
            $((stringify!($name), &[$(stringify!($ty)),*], stringify!($($output)?)),)*
            $((stringify!($newer), &[$(stringify!($newer_ty)),*], ""),)*
        ];
    };
    (@output) => { c_uint };
    (@output $output:ty) => { $output };
}
pub(super) use table;

/// Calls a function in the table of `$driver`.
macro_rules! call {
    ($driver:expr, $symbol:ident($($value:expr),*)) => {
        Status { call: stringify!($symbol), code: ($driver.0.$symbol)($($value),*) }
    };
}
pub(super) use call;

/// Implements methods of `Driver` that are one C call each.
macro_rules! forward {
    ($($name:ident($($argument:ident: $ty:ty),*) => $symbol:ident($($value:expr),*);)*) => {$(
        unsafe fn $name(&self, $($argument: $ty),*) -> Status {
            // SAFETY: the method has the contract of the function that it calls.
            unsafe { call!(self, $symbol($($value),*)) }
        }
    )*};
}
pub(super) use forward;

#[cfg(test)]
pub(super) mod check {
    use std::io::Write;
    use std::process::{Command, Stdio};

    /// A function's name, its parameters, and its result if that is not an error code.
    pub(crate) type Function = (&'static str, &'static [&'static str], &'static str);

    fn in_c(rust: &str) -> String {
        match (rust.strip_prefix("*mut "), rust.strip_prefix("*const "), rust) {
            (Some(pointee), ..) => format!("{}*", in_c(pointee)),
            (_, Some(pointee), _) => format!("{} const*", in_c(pointee)),
            (.., "usize") => "size_t".into(),
            (.., "u64") => "uint64_t".into(),
            _ => rust.replace("c_u", "unsigned ").replace("c_", ""),
        }
    }

    /// Has the C compiler assign each function to a pointer of the table's type, and compare each expression with its
    /// value. `status` is the header's type of error codes.
    pub(crate) fn against(prelude: &str, status: &str, functions: &[Function], values: &[(&str, u32)]) {
        let mut source = format!("{prelude}\n");
        for (name, parameters, output) in functions {
            let parameters: Vec<_> = parameters.iter().map(|ty| in_c(ty)).collect();
            let parameters = if parameters.is_empty() { "void".into() } else { parameters.join(", ") };
            let output = if output.is_empty() { status.into() } else { in_c(output) };
            source += &format!("{output} (*check_{name})({parameters}) = {name};\n");
        }
        for (name, value) in values {
            source += &format!("_Static_assert({name} == {value}, \"{name}\");\n");
        }
        let flags = ["-xc", "-fsyntax-only", "-Werror=incompatible-pointer-types", "-"];
        let mut compiler = Command::new("cc").args(flags).stdin(Stdio::piped()).spawn().unwrap();
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        assert!(compiler.wait().unwrap().success(), "{source}");
    }
}
