//! Every routine of OpenSHMEM: its prototype, its types, and the line of C that is its body.
//!
//! In a row, `#` is a type's name, `$T` the type, and `$N` its bytes. A body has `call`, which describes the routine, and
//! what `lamellae-openshmem/c/glue.h` declares. One that mentions `ctx` where the prototype does not is two routines, the
//! second with a context. A typed routine whose name begins with `shmem_#_` also has a generic form, if that is asked for.

use super::types::*;

pub struct Row {
    pub types: Vec<Type>,
    pub prototype: String,
    pub body: String,
    pub is_generic: bool,
    /// A reduction's name, and its result for `a` and `b`.
    pub operator: Option<(&'static str, &'static str)>,
}

#[derive(Default)]
struct Table(Vec<Row>);

impl Table {
    fn typed(&mut self, types: &[&str], prototype: impl Into<String>, body: impl Into<String>) -> &mut Row {
        let (prototype, body) = (prototype.into(), body.into());
        self.0.push_mut(Row {
            types: named(types),
            is_generic: prototype.contains("shmem_#_"),
            prototype,
            body,
            operator: None,
        })
    }

    fn plain(&mut self, prototype: impl Into<String>, body: impl Into<String>) {
        self.typed(&["none"], prototype, body);
    }

    /// A routine on each standard type, such as `shmem_int_put_nbi`, and on `sizes`, such as `shmem_put32_nbi`.
    fn typed_and_sized(
        &mut self,
        returns: &str,
        [name, suffix]: [&str; 2],
        sizes: &[&str],
        parameters: &str,
        body: &str,
    ) {
        self.typed(RMA, format!("{returns} shmem_#_{name}{suffix}({parameters})"), body);
        self.typed(sizes, format!("{returns} shmem_{name}#{suffix}({parameters})"), body);
    }
}

pub fn rows() -> Vec<Row> {
    let mut table = Table::default();
    for part in [library, memory, teams, contexts, transfers, atomics, waits, collectives, reductions] {
        part(&mut table);
    }
    table.0
}

fn library(table: &mut Table) {
    table.plain("void shmem_init(void)", "lamellae_init(SHMEM_THREAD_SERIALIZED, true, &call)");
    table.plain("void start_pes(int npes)", "lamellae_init(SHMEM_THREAD_SERIALIZED, false, &call)");
    table.plain(
        "int shmem_init_thread(int requested, int *provided)",
        "int level = lamellae_init(requested, true, &call); if (provided) *provided = level; return 0",
    );
    table.plain("void shmem_finalize(void)", "lamellae_finalize(&call)");
    table.plain("LAMELLAE_NORETURN void shmem_global_exit(int status)", "lamellae_global_exit(status)");
    table.plain("void shmem_query_thread(int *provided)", "*provided = lamellae_thread_level(&call)");
    table.plain("void shmem_query_initialized(int *initialized)", "*initialized = lamellae_is_initialized()");
    // Programs call these in every index. Being pure, `i % n_pes` and `i / n_pes` share one call and one division.
    for (name, old, value) in [("shmem_my_pe", "_my_pe", "MY_PE"), ("shmem_n_pes", "_num_pes", "N_PES")] {
        for name in [name, old] {
            table.plain(format!("LAMELLAE_PURE int {name}(void)"), format!("return {value}(&call)"));
        }
    }
    table.plain("int shmem_pe_accessible(int pe)", "return pe >= 0 && pe < N_PES(&call)");
    table.plain(
        "int shmem_addr_accessible(const void *addr, int pe)",
        "return pe >= 0 && pe < N_PES(&call) && lamellae_is_symmetric(addr, &call)",
    );
    table.plain(
        "void shmem_info_get_version(int *major, int *minor)",
        "*major = SHMEM_MAJOR_VERSION, *minor = SHMEM_MINOR_VERSION",
    );
    table.plain("void shmem_info_get_name(char *name)", "strcpy(name, SHMEM_VENDOR_STRING)");
    // The specification gives this one a meaning only in a profiling tool, and the rest only where caches are not coherent.
    table.plain("void shmem_pcontrol(int level, ...)", "");
    for name in ["clear_cache_inv", "set_cache_inv", "udcflush"] {
        table.plain(format!("void shmem_{name}(void)"), "");
    }
    for name in ["clear_cache_line_inv", "set_cache_line_inv", "udcflush_line"] {
        table.plain(format!("void shmem_{name}(void *dest)"), "");
    }
}

fn memory(table: &mut Table) {
    let allocate = "return lamellae_allocate(1, size, 1, false, &call)";
    for (names, returns, parameters, body) in [
        (["shmem_malloc", "shmalloc"], "void *", "size_t size", allocate),
        (
            ["shmem_realloc", "shrealloc"],
            "void *",
            "void *ptr, size_t size",
            "return lamellae_reallocate(ptr, size, &call)",
        ),
        (["shmem_free", "shfree"], "void ", "void *ptr", "lamellae_free(ptr, &call)"),
        (
            ["shmem_align", "shmemalign"],
            "void *",
            "size_t alignment, size_t size",
            "return lamellae_allocate(1, size, alignment, false, &call)",
        ),
    ] {
        names.iter().for_each(|name| table.plain(format!("{returns}{name}({parameters})"), body));
    }
    table.plain("void *shmem_malloc_with_hints(size_t size, long hints)", allocate);
    table.plain(
        "void *shmem_calloc(size_t count, size_t size)",
        "return lamellae_allocate(count, size, 1, true, &call)",
    );
    table.plain("void *shmem_ptr(const void *dest, int pe)", "return lamellae_ptr(SHMEM_TEAM_WORLD, dest, pe, &call)");
    table.plain(
        "void *shmem_team_ptr(shmem_team_t team, const void *dest, int pe)",
        "return lamellae_ptr(team, dest, pe, &call)",
    );
}

fn teams(table: &mut Table) {
    table.plain("int shmem_team_my_pe(shmem_team_t team)", "return lamellae_team_my_pe(team, &call)");
    table.plain("int shmem_team_n_pes(shmem_team_t team)", "return lamellae_team_n_pes(team, &call)");
    table.plain(
        "int shmem_team_get_config(shmem_team_t team, long config_mask, shmem_team_config_t *config)",
        "int contexts = lamellae_team_num_contexts(team, &call); \
         bool is_wanted = config_mask & SHMEM_TEAM_NUM_CONTEXTS; \
         if (contexts < 0 || config_mask & ~SHMEM_TEAM_NUM_CONTEXTS || (is_wanted && !config)) return -1; \
         if (is_wanted) config->num_contexts = contexts; \
         return 0",
    );
    table.plain(
        "int shmem_team_translate_pe(shmem_team_t src_team, int src_pe, shmem_team_t dest_team)",
        "return lamellae_team_translate(src_team, src_pe, dest_team, &call)",
    );
    table.plain(
        "int shmem_team_split_strided(shmem_team_t parent_team, int start, int stride, int size, \
         const shmem_team_config_t *config, long config_mask, shmem_team_t *new_team)",
        "int triplet[] = {start, stride, size}; \
         return lamellae_split_strided(parent_team, triplet, NUM_CONTEXTS(config, config_mask), new_team, &call)",
    );
    table.plain(
        "int shmem_team_split_2d(shmem_team_t parent_team, int xrange, \
         const shmem_team_config_t *xaxis_config, long xaxis_mask, shmem_team_t *xaxis_team, \
         const shmem_team_config_t *yaxis_config, long yaxis_mask, shmem_team_t *yaxis_team)",
        "int contexts[] = {NUM_CONTEXTS(xaxis_config, xaxis_mask), NUM_CONTEXTS(yaxis_config, yaxis_mask)}; \
         return lamellae_split_2d(parent_team, xrange, contexts, xaxis_team, yaxis_team, &call)",
    );
    table.plain("void shmem_team_destroy(shmem_team_t team)", "lamellae_team_destroy(team, &call)");
}

fn contexts(table: &mut Table) {
    let create = |team| format!("return (*ctx = lamellae_ctx_create({team}, &call)) ? 0 : -1");
    table.plain("int shmem_ctx_create(long options, shmem_ctx_t *ctx)", create("SHMEM_TEAM_WORLD"));
    table.plain("int shmem_team_create_ctx(shmem_team_t team, long options, shmem_ctx_t *ctx)", create("team"));
    table.plain("void shmem_ctx_destroy(shmem_ctx_t ctx)", "lamellae_ctx_destroy(ctx, &call)");
    table.plain(
        "int shmem_ctx_get_team(shmem_ctx_t ctx, shmem_team_t *team)",
        "return (*team = lamellae_ctx_team(ctx, &call)) ? 0 : -1",
    );
    // A session is only a hint.
    table.plain(
        "void shmem_ctx_session_start(shmem_ctx_t ctx, long options, const shmem_ctx_session_config_t *config, long config_mask)",
        "",
    );
    table.plain("void shmem_ctx_session_stop(shmem_ctx_t ctx)", "");
    table.plain("void shmem_fence(void)", "lamellae_fence(ctx, &call)");
    table.plain("void shmem_quiet(void)", "lamellae_quiet(ctx, &call)");
    table.plain("void shmem_pe_quiet(const int *target_pes, size_t npes)", "if (npes) lamellae_quiet(ctx, &call)");
}

fn transfers(table: &mut Table) {
    let arrays = "$T *dest, const $T *source";
    for (name, suffix) in [("put", ""), ("put", "_nbi"), ("get", ""), ("get", "_nbi")] {
        let body = format!("lamellae_{name}{suffix}(ctx, dest, source, nelems, pe, &call)");
        table.typed_and_sized(
            "void",
            [name, suffix],
            &[SIZES, "mem"],
            &format!("{arrays}, size_t nelems, int pe"),
            &body,
        );
        if name == "put" {
            table.typed_and_sized(
                "void",
                [name, &format!("_signal{suffix}")],
                &[SIZES, "mem"],
                &format!("{arrays}, size_t nelems, uint64_t *sig_addr, uint64_t signal, int sig_op, int pe"),
                &format!(
                    "lamellae_put_signal{suffix}(ctx, dest, source, nelems, pe, &call); \
                     lamellae_signal(ctx, sig_addr, signal, sig_op, pe, &call)"
                ),
            );
        }
    }
    for (name, ends, is_put) in [("put", "dest, source, dst, sst", true), ("get", "source, dest, sst, dst", false)] {
        for (prefix, counts, shape) in
            [("i", "size_t nelems", "1, nelems"), ("ib", "size_t bsize, size_t nblocks", "bsize, nblocks")]
        {
            table.typed_and_sized(
                "void",
                [&format!("{prefix}{name}"), ""],
                &[SIZES],
                &format!("{arrays}, ptrdiff_t dst, ptrdiff_t sst, {counts}, int pe"),
                &format!("lamellae_strided(ctx, &(struct blocks){{{ends}, {shape}}}, {is_put}, pe, &call)"),
            );
        }
    }
    let (p, g) = ("void shmem_#_p($T *dest, $T value, int pe)", "$T shmem_#_g(const $T *source, int pe)");
    table.typed(WORDS, p, "lamellae_p$N(ctx, dest, BITS(value), pe, &call)");
    table.typed(WORDS, g, "return VALUE($T, lamellae_g$N(ctx, source, pe, &call))");
    table.typed(&["longdouble"], p, "lamellae_put(ctx, dest, &value, 1, pe, &call)");
    table.typed(&["longdouble"], g, "$T value; lamellae_get(ctx, &value, source, 1, pe, &call); return value");
}

fn atomics(table: &mut Table) {
    let (bitwise, value) = (&[BITWISE_AMO][..], ["$T *dest, $T value", "dest", "BITS(value)", "0"]);
    let exchange = ["$T *dest, $T cond, $T value", "dest", "BITS(value)", "BITS(cond)"];
    // The names are the one that fetches and the one that does not: today's, and the deprecated. Programs use the latter on
    // more types than the specification has them for.
    for (types, names, op, [parameters, word, operand, expected]) in [
        (EXTENDED_AMO, [["fetch", ""]; 2], "load", ["const $T *source", "source", "0", "0"]),
        (EXTENDED_AMO, [["swap", "set"]; 2], "store", value),
        (AMO, [["compare_swap", ""], ["cswap", ""]], "exchange", exchange),
        (AMO, [["fetch_inc", "inc"], ["finc", "inc"]], "add", ["$T *dest", "dest", "1", "0"]),
        (AMO, [["fetch_add", "add"], ["fadd", "add"]], "add", value),
        (bitwise, [["fetch_and", "and"], [""; 2]], "and", value),
        (bitwise, [["fetch_or", "or"], [""; 2]], "or", value),
        (bitwise, [["fetch_xor", "xor"], [""; 2]], "xor", value),
    ] {
        table.typed(
            types,
            format!("void shmem_#_atomic_{}_nbi($T *fetch, {parameters}, int pe)", names[0][0]),
            format!("lamellae_nbi_{op}$N(ctx, {word}, {operand}, {expected}, pe, &call, fetch)"),
        );
        let types_of = |name: &str| if name.is_empty() { &[] } else { types };
        for ([fetching, plain], (prefix, context)) in
            names.into_iter().zip([("atomic_", "ctx"), ("", "SHMEM_CTX_DEFAULT")])
        {
            table.typed(
                types_of(fetching),
                format!("$T shmem_#_{prefix}{fetching}({parameters}, int pe)"),
                format!("return VALUE($T, lamellae_fetch_{op}$N({context}, {word}, {operand}, {expected}, pe, &call))"),
            );
            table.typed(
                types_of(plain),
                format!("void shmem_#_{prefix}{plain}({parameters}, int pe)"),
                format!("lamellae_{op}$N({context}, {word}, {operand}, pe, &call)"),
            );
        }
    }
    table.plain(
        "long shmem_swap(long *dest, long value, int pe)",
        "return lamellae_fetch_store8(SHMEM_CTX_DEFAULT, dest, value, 0, pe, &call)",
    );
    for (name, op) in [("set", "store"), ("add", "add")] {
        let prototype = format!("void shmem_signal_{name}(uint64_t *sig_addr, uint64_t signal, int pe)");
        table.typed(&["uint64"], prototype, format!("lamellae_{op}8(ctx, sig_addr, signal, pe, &call)")).is_generic =
            true;
    }
}

fn waits(table: &mut Table) {
    let (until, changed) = (
        "lamellae_wait_until(ivar, cmp, cmp_value, &call)",
        "lamellae_wait_until(ivar, SHMEM_CMP_NE, cmp_value, &call)",
    );
    table.typed(WAIT, "void shmem_#_wait_until($T *ivar, int cmp, $T cmp_value)", until);
    table.typed(
        WAIT,
        "int shmem_#_test($T *ivar, int cmp, $T cmp_value)",
        "return lamellae_test(ivar, cmp, cmp_value, &call)",
    );
    table.typed(WAIT, "void shmem_#_wait($T *ivar, $T cmp_value)", changed).is_generic = false;
    table.plain("void shmem_wait_until(long *ivar, int cmp, long cmp_value)", until);
    table.plain("void shmem_wait(long *ivar, long cmp_value)", changed);
    table.typed(
        &["uint64"],
        "uint64_t shmem_signal_wait_until(uint64_t *sig_addr, int cmp, uint64_t cmp_value)",
        "return lamellae_wait_until(sig_addr, cmp, cmp_value, &call)",
    );
    table.plain(
        "uint64_t shmem_signal_fetch(const uint64_t *sig_addr)",
        "return lamellae_signal_fetch(sig_addr, &call)",
    );
    for (name, blocks, all_returns) in [("wait_until", true, "void"), ("test", false, "int")] {
        for (suffix, parameter, values) in
            [("", "$T cmp_value", "&cmp_value, 0"), ("_vector", "const $T *cmp_values", "cmp_values, 1")]
        {
            for (which, returns, indices, passed) in [
                ("all", all_returns, "", ""),
                ("any", "size_t", "", ""),
                ("some", "size_t", "size_t *indices, ", "indices, "),
            ] {
                let parameters = format!("$T *ivars, size_t nelems, {indices}const int *status, int cmp, {parameter}");
                let set = format!("&(struct set){{ivars, nelems, status, cmp, {values}, {blocks}}}");
                let result = if returns == "void" { "" } else { "return " };
                table.typed(
                    WAIT,
                    format!("{returns} shmem_#_{name}_{which}{suffix}({parameters})"),
                    format!("{result}lamellae_{which}({set}, {passed}&call)"),
                );
            }
        }
    }
    table.plain("void shmem_set_lock(long *lock)", "lamellae_set_lock(lock, &call)");
    table.plain("void shmem_clear_lock(long *lock)", "lamellae_clear_lock(lock, &call)");
    table.plain("int shmem_test_lock(long *lock)", "return !lamellae_try_lock(lock, &call)");
}

const ACTIVE_SET: &str = "int PE_start, int logPE_stride, int PE_size";

fn collectives(table: &mut Table) {
    for name in ["barrier", "sync"] {
        table.plain(format!("void shmem_{name}_all(void)"), format!("lamellae_{name}(SHMEM_TEAM_WORLD, &call)"));
        table.plain(
            format!("void shmem_{name}({ACTIVE_SET}, long *pSync)"),
            format!("lamellae_{name}(ACTIVE_SET, &call)"),
        );
    }
    table.plain("int shmem_team_sync(shmem_team_t team)", "lamellae_sync(team, &call); return 0");
    for (name, parameters, function, [arguments, old_arguments]) in [
        ("broadcast", "size_t nelems, int PE_root", "broadcast", ["nelems, PE_root, true", "nelems, PE_root, false"]),
        ("collect", "size_t nelems", "collect", ["nelems"; 2]),
        ("fcollect", "size_t nelems", "fcollect", ["nelems"; 2]),
        ("alltoall", "size_t nelems", "alltoall", ["(ptrdiff_t[]){1, 1}, nelems"; 2]),
        (
            "alltoalls",
            "ptrdiff_t dst, ptrdiff_t sst, size_t nelems",
            "alltoall",
            ["(ptrdiff_t[]){dst, sst}, nelems"; 2],
        ),
    ] {
        table.typed_and_sized(
            "int",
            [name, ""],
            &["mem"],
            &format!("shmem_team_t team, $T *dest, const $T *source, {parameters}"),
            &format!("lamellae_{function}(team, dest, source, {arguments}, &call); return 0"),
        );
        table.typed(
            &["32 64"],
            format!("void shmem_{name}#(void *dest, const void *source, {parameters}, {ACTIVE_SET}, long *pSync)"),
            format!("lamellae_{function}(ACTIVE_SET, dest, source, {old_arguments}, &call)"),
        );
    }
}

fn reductions(table: &mut Table) {
    let (bitwise, old_bitwise, sum) = (&[BITWISE_REDUCE][..], &[OLD_BITWISE_REDUCE][..], ("sum", "a + b"));
    let arrays = "$T *dest, const $T *source";
    for (types, old_types, operator @ (name, _)) in [
        (bitwise, old_bitwise, ("and", "a & b")),
        (bitwise, old_bitwise, ("or", "a | b")),
        (bitwise, old_bitwise, ("xor", "a ^ b")),
        (RMA, OLD_ORDERED, ("max", "a < b || a != a ? b : a")),
        (RMA, OLD_ORDERED, ("min", "b < a || a != a ? b : a")),
        (ARITHMETIC, OLD_ARITHMETIC, sum),
        (ARITHMETIC, OLD_ARITHMETIC, ("prod", "a * b")),
    ] {
        let prototype = format!("int shmem_#_{name}_reduce(shmem_team_t team, {arrays}, size_t nreduce)");
        table.typed(types, prototype, "lamellae_reduce(team, dest, source, nreduce, &call); return 0").operator =
            Some(operator);
        let prototype =
            format!("void shmem_#_{name}_to_all({arrays}, int nreduce, {ACTIVE_SET}, $T *pWrk, long *pSync)");
        let old = table.typed(old_types, prototype, "lamellae_reduce(ACTIVE_SET, dest, source, nreduce, &call)");
        (old.operator, old.is_generic) = (Some(operator), false);
    }
    for (name, is_exclusive) in [("inscan", false), ("exscan", true)] {
        let prototype = format!("int shmem_#_sum_{name}(shmem_team_t team, {arrays}, size_t nelems)");
        let body = format!("lamellae_scan(team, dest, source, nelems, {is_exclusive}, &call); return 0");
        table.typed(ARITHMETIC, prototype, body).operator = Some(sum);
    }
}
