//! The header for kernels: its logic on the CPU, and its code from NVIDIA's compiler.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::process::Command;
use std::ptr::null_mut;

use lamellae_gpu::KERNEL_HEADER;
use libloading::Library;

#[test]
#[ignore = "not run: it needs a C++ compiler"]
fn its_logic_holds_on_the_cpu() {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("kernel-header-{}", std::process::id()));
    let flags = ["-std=c++11", "-O1", "-pthread", "-Wall", "-Werror", "-Iinclude", "tests/header/on_cpu.cpp", "-o"];
    assert!(Command::new("c++").args(flags).arg(&program).status().unwrap().success());
    let output = Command::new("timeout").arg("120").arg(&program).output().unwrap();
    std::fs::remove_file(program).unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "20 rounds, 0 wrong\n".repeat(3), "{output:?}");
}

type Program = *mut c_void;
type Text = *const c_char;

/// Compiles `source` to PTX, and on to machine code, with the header at hand. A warning fails it.
fn compile(nvrtc: &Library, source: &str, architecture: &CStr) -> String {
    let (source, header) = (CString::new(source).unwrap(), CString::new(KERNEL_HEADER).unwrap());
    // SAFETY: these are the types in `nvrtc.h`, and each buffer has the size that the library asks for.
    unsafe {
        type Create = unsafe extern "C" fn(&mut Program, Text, Text, c_int, &Text, &Text) -> c_int;
        let create = nvrtc.get::<Create>("nvrtcCreateProgram").unwrap();
        let build = nvrtc.get::<unsafe extern "C" fn(Program, c_int, &Text) -> c_int>("nvrtcCompileProgram").unwrap();
        let (mut program, name) = (null_mut(), c"lamellae_kernel.h");
        assert_eq!(create(&mut program, source.as_ptr(), c"ring.cu".as_ptr(), 1, &header.as_ptr(), &name.as_ptr()), 0);
        let status = build(program, 1, &architecture.as_ptr());
        let read = |what: &str| {
            let size = nvrtc.get::<unsafe extern "C" fn(Program, &mut usize) -> c_int>(format!("nvrtcGet{what}Size"));
            let fill = nvrtc.get::<unsafe extern "C" fn(Program, *mut u8) -> c_int>(format!("nvrtcGet{what}"));
            let mut len = 0;
            assert_eq!(size.unwrap()(program, &mut len), 0);
            let mut text = vec![0; len];
            assert_eq!(fill.unwrap()(program, text.as_mut_ptr()), 0);
            String::from_utf8_lossy(&text).trim_end_matches('\0').to_owned()
        };
        assert_eq!((status, read("ProgramLog")), (0, String::new()));
        read("PTX")
    }
}

#[test]
#[ignore = "not run: it needs libnvrtc on the library path"]
fn nvrtc_compiles_it_with_the_scope_of_the_system() {
    // SAFETY: the library's initialisers are sound.
    let nvrtc = ["libnvrtc.so.13", "libnvrtc.so.12"].iter().find_map(|name| unsafe { Library::new(*name) }.ok());
    let nvrtc = nvrtc.expect("libnvrtc cannot be loaded");
    for architecture in [c"-arch=sm_75", c"-arch=sm_90"] {
        let ptx = compile(&nvrtc, include_str!("ring.cu"), architecture);
        let instructions = |start: &'static str| ptx.split_whitespace().filter(move |word| word.starts_with(start));
        for operation in [".exch", ".add", ".cas"] {
            assert!(instructions("atom.").any(|it| it.contains(operation)), "no {operation} in {ptx}");
        }
        assert!(["atom.", "red.", "membar", "fence"].into_iter().flat_map(instructions).all(|it| it.contains(".sys")));
        assert!(instructions("membar").chain(instructions("fence")).count() > 0, "{ptx}");
        assert!(instructions("ld.volatile").count() > 0 && instructions("st.volatile").count() > 0, "{ptx}");
    }
}
