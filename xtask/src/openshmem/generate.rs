//! Writing the headers and the routines' C from the table.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use super::table::{Row, rows};
use super::types::{Class, Type};

/// The constants that also go by their names with an underscore in front.
const OLD_CONSTANTS: &str = "MAJOR_VERSION MINOR_VERSION MAX_NAME_LEN VENDOR_STRING CMP_LT CMP_EQ CMP_LE CMP_GT CMP_NE CMP_GE \
    SYNC_VALUE ALLTOALL_SYNC_SIZE ALLTOALLS_SYNC_SIZE BARRIER_SYNC_SIZE BCAST_SYNC_SIZE COLLECT_SYNC_SIZE REDUCE_SYNC_SIZE \
    REDUCE_MIN_WRKDATA_SIZE";

/// What shmem4py asks whether a library has.
const PYTHON_FEATURES: &str = "SHMEM_CTX_INVALID shmem_team_t shmem_malloc_with_hints shmem_amo_nbi shmem_put_signal \
    shmem_signal_fetch shmem_signal_wait_until shmem_broadcast shmem_broadcastmem shmem_collect shmem_collectmem shmem_fcollect \
    shmem_fcollectmem shmem_alltoall shmem_alltoallmem shmem_alltoalls shmem_alltoallsmem shmem_reduce shmem_wait_test_many \
    shmem_pcontrol";

/// One name that the library exports.
pub struct Routine {
    name: String,
    /// All that comes before the name.
    returns: String,
    parameters: String,
    body: String,
    ty: Type,
    has_context: bool,
    /// The name of its generic form, and its own after `shmem_` and any `ctx_`.
    generic: Option<(String, String)>,
    operator: Option<(&'static str, &'static str)>,
}

impl Routine {
    fn new(row: &Row, ty: Type, has_context: bool) -> Self {
        let fill = |text: &str| text.replace('#', ty.name).replace("$T", ty.c).replace("$N", &ty.size.to_string());
        let (head, parameters) =
            row.prototype.trim_end_matches(')').split_once('(').expect("a prototype has parameters");
        let (returns, name) = head.split_at(head.rfind([' ', '*']).expect("a prototype has a result") + 1);
        let generic = row.is_generic.then(|| (name.replace("#_", ""), fill(name.trim_start_matches("shmem_"))));
        let (mut name, mut parameters, mut body) = (fill(name), fill(parameters), fill(&row.body));
        if has_context {
            name = name.replacen("shmem_", "shmem_ctx_", 1);
            parameters = format!("shmem_ctx_t ctx, {parameters}").trim_end_matches(", void").into();
        } else if takes_context(row) {
            body = body.replace("(ctx,", "(SHMEM_CTX_DEFAULT,");
        }
        Self { name, returns: fill(returns), parameters, body, ty, has_context, generic, operator: row.operator }
    }

    fn prototype(&self, prefix: &str) -> String {
        format!("{}{prefix}{}({})", self.returns, self.name, self.parameters)
    }

    fn declaration(&self, prefix: &str) -> String {
        let extension = if self.ty.class == Class::Complex { "LAMELLAE_EXTENSION " } else { "" };
        format!("{extension}LAMELLAE_ROUTINE {};", self.prototype(prefix))
    }

    /// The parameters' names, each as `pass` makes it from its declaration and name.
    fn arguments(&self, pass: impl Fn(&str, &str) -> String) -> String {
        let each = self.parameters.split(", ").map(|it| pass(it, it.rsplit([' ', '*']).next().unwrap_or(it)));
        Vec::from_iter(each).join(", ")
    }

    /// The name and definition of its operator, if it is a reduction.
    fn combine(&self) -> Option<(String, String)> {
        let (operator, result) = self.operator?;
        let name = format!("{operator}_{}", self.ty.basic);
        Some((name.clone(), format!("COMBINE({name}, {}, {result})", self.ty.c)))
    }

    /// The profiling name is the real one, and the usual name a weak alias that a tool can replace.
    fn definition(&self) -> String {
        let (Self { name, body, ty, .. }, mut kind) = (self, DefaultHasher::new());
        (self.operator, ty.size, ty.class as u8).hash(&mut kind);
        let (len, size, kind, is_signed) = (name.len(), ty.size, kind.finish(), ty.class == Class::Signed);
        let combine = self.combine().map_or("NULL".into(), |(name, _)| name);
        let call =
            format!("static const struct call call = {{\"{name}\", {len}, {size}, {kind}u, {is_signed}, {combine}}};");
        let call = if body.contains("&call") { &call } else { "" };
        let alias = format!("__attribute__((weak, alias(\"p{name}\"))) {};", self.prototype(""));
        format!("{} {{ {call} {body}; }}\n{alias}", self.prototype("p"))
    }
}

fn takes_context(row: &Row) -> bool {
    row.body.contains("(ctx,") && !row.prototype.contains("ctx")
}

pub fn routines() -> Vec<Routine> {
    let forms = |row: Row| {
        let contexts = [false, true].into_iter().filter(|&has_context| !has_context || takes_context(&row));
        Vec::from_iter(
            contexts
                .flat_map(|has_context| row.types.iter().map(move |&ty| (ty, has_context)))
                .map(|(ty, has_context)| Routine::new(&row, ty, has_context)),
        )
    };
    rows().into_iter().flat_map(forms).collect()
}

fn lines(lines: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(lines).join("\n")
}

/// The routines behind each generic name: one for each different type, with and without a context.
fn generics(routines: &[Routine]) -> BTreeMap<&str, Vec<&Routine>> {
    let mut generics = BTreeMap::<_, Vec<&Routine>>::new();
    for routine in routines {
        let Some((name, _)) = &routine.generic else { continue };
        let known = generics.entry(name.as_str()).or_default();
        if known.iter().all(|other| (other.ty.basic, other.has_context) != (routine.ty.basic, routine.has_context)) {
            known.push(routine);
        }
    }
    generics
}

/// The macros for one generic name of C11.
fn selection(name: &str, forms: &[&Routine]) -> String {
    let plain = forms.iter().filter(|routine| !routine.has_context);
    let choices =
        Vec::from_iter(plain.filter_map(|it| Some(format!("{}: shmem_##form##{}", it.ty.c, it.generic.as_ref()?.1))));
    let choose = match forms.iter().any(|routine| routine.has_context) {
        true => format!("LAMELLAE_BY_CTX(LAMELLAE_{name}, __VA_ARGS__)"),
        false => format!("LAMELLAE_BY_TYPE(LAMELLAE_{name}, , __VA_ARGS__)"),
    };
    format!("#define LAMELLAE_{name}(form) {}\n#define {name}(...) {choose}(__VA_ARGS__)", choices.join(", "))
}

/// The overloads for C++: the generic names, and the complex routines on `std::complex`.
fn overloads(routines: &[Routine]) -> String {
    let exported = BTreeSet::from_iter(routines.iter().map(|routine| (&*routine.name, &*routine.parameters)));
    let generic =
        generics(routines).into_iter().flat_map(|(name, forms)| forms.into_iter().map(move |form| (name, form)));
    let generic = Vec::from_iter(generic.filter(|(name, form)| !exported.contains(&(name, &form.parameters))));
    let on_c_types = generic.iter().map(|(name, it)| {
        let arguments = it.arguments(|_, name| name.into());
        format!(
            "LAMELLAE_EXTENSION inline {}{name}({}) {{ return {}({arguments}); }}",
            it.returns, it.parameters, it.name
        )
    });
    let named = generic.iter().copied().chain(routines.iter().map(|routine| (&*routine.name, routine)));
    let on_classes = named.filter(|(_, it)| it.ty.class == Class::Complex).map(|(name, it)| {
        let (c, class) = (it.ty.c, format!("Complex<{}>", it.ty.c.trim_end_matches(" _Complex")));
        let cast = |parameter: &str, name: &str| format!("({}){name}", parameter.trim_end_matches(name));
        let head = format!("{}{name}({})", it.returns, it.parameters.replace(c, &class));
        format!(
            "template <template <class> class Complex> inline {head} {{ return LAMELLAE_EXTENSION {}({}); }}",
            it.name,
            it.arguments(cast)
        )
    });
    lines(on_c_types.chain(on_classes))
}

pub fn shmem_h(template: &str, routines: &[Routine]) -> String {
    template
        .replace(
            "@OLD_CONSTANTS@",
            &lines(OLD_CONSTANTS.split(' ').map(|name| format!("#define _SHMEM_{name} SHMEM_{name}"))),
        )
        .replace(
            "@PYTHON_FEATURES@",
            &lines(PYTHON_FEATURES.split(' ').map(|name| format!("#define PySHMEM_HAVE_{name} 1"))),
        )
        .replace("@PROTOTYPES@", &lines(routines.iter().map(|routine| routine.declaration(""))))
        .replace("@OVERLOADS@", &overloads(routines))
        .replace("@GENERICS@", &lines(generics(routines).iter().map(|(name, forms)| selection(name, forms))))
}

pub fn pshmem_h(template: &str, routines: &[Routine]) -> String {
    template.replace("@PROTOTYPES@", &lines(routines.iter().map(|routine| routine.declaration("p"))))
}

/// The C of the reductions' operators, and of every routine.
pub fn glue(routines: &[Routine]) -> String {
    let operators = BTreeMap::from_iter(routines.iter().filter_map(Routine::combine));
    let definitions = routines.iter().map(Routine::definition);
    lines(["#include \"glue.h\"".into()].into_iter().chain(operators.into_values()).chain(definitions))
}

/// What the library exports, a name a line.
pub fn names(routines: &[Routine]) -> String {
    routines.iter().map(|routine| format!("{0}\np{0}\n", routine.name)).collect()
}
