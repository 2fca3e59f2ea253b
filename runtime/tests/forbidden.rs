//! What the types forbid. Each program in `forbidden/` must fail to compile, with the message that is beside it.

#[test]
fn each_program_is_refused_for_its_own_reason() {
    trybuild::TestCases::new().compile_fail("tests/forbidden/*.rs");
}
