//! Seeded values of types with every serde attribute, alone and inside each other, must arrive as they were sent.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Debug;
use std::net::IpAddr;

use fastrand::Rng;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Value, json};

use super::tests::encode;
use super::{COMPACT, Step, Wire, decode, decode_whole};
use crate::Error;

trait Animal: Wire + PartialEq + Debug {
    fn draw(random: &mut Rng) -> Self;

    /// Resets what the type's own attributes keep from travelling.
    fn forget(&mut self) {}
}

macro_rules! animals {
    ($($ty:ty = |$random:ident| $draw:expr $(, |$this:ident| $forget:expr)?;)*) => {$(
        impl Animal for $ty {
            fn draw($random: &mut Rng) -> Self {
                $draw
            }

            $(fn forget(&mut self) {
                let $this = self;
                $forget;
            })?
        }
    )*};
}

fn draw<T: Animal>(random: &mut Rng) -> T {
    T::draw(random)
}

macro_rules! one_of {
    ($random:ident: $($choice:expr),+) => {{
        let choices = [$($choice),+];
        let index = $random.usize(..choices.len());
        choices.into_iter().nth(index).unwrap()
    }};
}

macro_rules! types {
    ($($item:item)*) => {$(
        #[derive(Serialize, Deserialize, PartialEq, Debug)]
        $item
    )*};
}

fn seven() -> u32 {
    7
}

fn is_zero(number: &u32) -> bool {
    *number == 0
}

types! {
    struct Plain { number: u32, text: String, maybe: Option<Option<u32>>, shape: Shape }
    enum Shape { Unit, One(u32), Two(u32, String), Named { list: Vec<u32> } }

    enum Order { #[serde(skip)] #[expect(dead_code)] Local, Deposit(u32), Withdraw(u32) }
    // The alias makes up for the skipped variant in the list of names.
    enum Aliased { #[serde(skip)] #[expect(dead_code)] Local, #[serde(alias = "A")] B, C, D }
    enum OneWay { #[serde(skip_serializing)] In(u32), Both(u32), #[serde(skip_deserializing)] Out(u32) }

    struct SkipIf {
        #[serde(default, skip_serializing_if = "Vec::is_empty")] tags: Vec<u32>,
        #[serde(skip_serializing_if = "Option::is_none")] maybe: Option<u32>,
        values: Vec<u32>,
    }
    struct NoDefault {
        #[serde(skip_serializing_if = "Vec::is_empty")] tags: Vec<u32>,
        #[serde(skip_serializing_if = "String::is_empty")] text: String,
        #[serde(skip_serializing_if = "is_zero")] number: u32,
        values: Vec<u32>,
    }
    struct Unsent { #[serde(skip_serializing, default = "seven")] gone: u32, #[serde(skip)] own: u32, kept: u32 }
    struct Unread { #[serde(skip_deserializing)] gone: u32, #[serde(alias = "old")] kept: u32 }
    struct Crossed { #[serde(skip_serializing, default = "seven")] unsent: u32, #[serde(skip_deserializing)] unread: u32 }
    struct Trailing(u32, #[serde(skip)] u32, #[serde(default, skip_serializing_if = "Vec::is_empty")] Vec<u32>);

    #[serde(rename_all(serialize = "camelCase"))]
    struct Renamed {
        #[serde(skip_serializing_if = "Option::is_none")] first_field: Option<u32>,
        #[serde(default, rename(deserialize = "type"))] kind: u32,
        last_field: Option<u32>,
    }
    #[serde(rename_all(deserialize = "snake_case"))]
    enum RenamedVariants { FirstOne, SecondOne(u32) }

    #[serde(untagged)]
    enum Loose { Nothing, Number(u32), Text(String), Address { ip: IpAddr }, List(Vec<Loose>) }
    #[serde(deny_unknown_fields)]
    struct Lenient { #[serde(deserialize_with = "number_or_text")] numbers: Vec<u32> }
    struct Mismatched(#[serde(serialize_with = "as_bytes")] Vec<u8>);

    struct Flat<T> { id: u32, #[serde(flatten)] inner: Field<T>, #[serde(flatten)] rest: BTreeMap<String, u32> }
    struct Numbered { name: String, #[serde(flatten)] rest: BTreeMap<i16, u32> }
    struct Optional { id: u32, #[serde(flatten)] host: Option<Field<IpAddr>> }
    // A zero reads the same whatever it is taken for.
    struct Converted { #[serde(deserialize_with = "from_float")] number: u32, #[serde(deserialize_with = "or_false")] flag: bool }
    struct Cached { #[serde(skip_deserializing)] cache: Option<Plain>, kept: u32 }
    struct Field<T> { field: T }
    #[serde(tag = "type")]
    enum Internal<T> { Unit, Holding { held: T } }
    #[serde(tag = "t", content = "c")]
    enum Adjacent<T> { Unit, Holding(T), Pair(u32, u32), Named { number: u32 } }
    #[serde(untagged)]
    enum Untagged<T> { Number(u32), Holding { held: T } }
    #[serde(transparent)]
    struct Clear<T> { inner: T }
}

fn number_or_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u32>, D::Error> {
    let number = |value: Value| value.as_u64().map_or(0, |number| number as u32);
    Ok(Vec::deserialize(deserializer)?.into_iter().map(number).collect())
}

fn from_float<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    f32::deserialize(deserializer).map(|number| number as u32)
}

fn or_false<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

fn as_bytes<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}

// Values are often zero or empty, where a wrong format could be right by luck.
animals! {
    u32 = |r| one_of!(r: 0, 1, r.u32(..));
    String = |r| "é".repeat(r.usize(..3));
    IpAddr = |r| one_of!(r: IpAddr::V4(r.u32(..).into()), IpAddr::V6(r.u128(..).into()));
    Value = |r| one_of!(r: Value::Null, json!(-1), json!(0.5), json!([draw::<u32>(r), "", {"a": [null, true]}]));
    Plain = |r| Plain { number: draw(r), text: draw(r), maybe: draw(r), shape: draw(r) };
    Shape = |r| one_of!(r: Shape::Unit, Shape::One(draw(r)), Shape::Two(draw(r), draw(r)), Shape::Named { list: draw(r) });
    Order = |r| one_of!(r: Order::Deposit(draw(r)), Order::Withdraw(draw(r)));
    Aliased = |r| one_of!(r: Aliased::B, Aliased::C, Aliased::D);
    OneWay = |r| OneWay::Both(draw(r));
    SkipIf = |r| SkipIf { tags: draw(r), maybe: draw(r), values: draw(r) };
    NoDefault = |r| NoDefault { tags: draw(r), text: draw(r), number: draw(r), values: draw(r) };
    Unsent = |r| Unsent { gone: draw(r), own: draw(r), kept: draw(r) }, |it| (it.gone, it.own) = (7, 0);
    Unread = |r| Unread { gone: draw(r), kept: draw(r) }, |it| it.gone = 0;
    Crossed = |r| Crossed { unsent: draw(r), unread: draw(r) }, |it| (it.unsent, it.unread) = (7, 0);
    Trailing = |r| Trailing(draw(r), draw(r), draw(r)), |it| it.1 = 0;
    Renamed = |r| Renamed { first_field: draw(r), kind: draw(r), last_field: draw(r) };
    RenamedVariants = |r| one_of!(r: RenamedVariants::FirstOne, RenamedVariants::SecondOne(draw(r)));
    Loose = |r| match r.u8(..5) {
        0 => Loose::List(draw(r)),
        _ => one_of!(r: Loose::Nothing, Loose::Number(draw(r)), Loose::Text(draw(r)), Loose::Address { ip: draw(r) }),
    };
    Numbered = |r| Numbered { name: draw(r), rest: [(r.i16(..), draw(r))].into() };
    Optional = |r| Optional { id: draw(r), host: r.bool().then(|| Field { field: draw(r) }) };
    Converted = |r| Converted { number: r.u32(..2), flag: r.bool() };
    Cached = |r| Cached { cache: draw(r), kept: draw(r) }, |it| it.cache = None;
    Lenient = |r| Lenient { numbers: draw(r) };
    Mismatched = |r| Mismatched(vec![r.u8(..); r.usize(..3)]);
}

macro_rules! cages {
    ($($ty:ty = |$random:ident| $draw:expr, |$this:ident| $forget:expr;)*) => {$(
        impl<T: Animal> Animal for $ty {
            fn draw($random: &mut Rng) -> Self {
                $draw
            }

            fn forget(&mut self) {
                let $this = self;
                $forget;
            }
        }
    )*};
}

cages! {
    Vec<T> = |r| (0..r.usize(..3)).map(|_| draw(r)).collect(), |it| it.iter_mut().for_each(T::forget);
    Option<T> = |r| r.bool().then(|| draw(r)), |it| it.iter_mut().for_each(T::forget);
    HashMap<u32, T> = |r| (0..r.u32(..4)).map(|key| (key, draw(r))).collect(), |it| it.values_mut().for_each(T::forget);
    (T, Value) = |r| (draw(r), draw(r)), |it| it.0.forget();
    Clear<T> = |r| Clear { inner: draw(r) }, |it| it.inner.forget();
    Flat<T> = |r| Flat { id: draw(r), inner: Field { field: draw(r) }, rest: [("more".into(), draw(r))].into() },
        |it| it.inner.field.forget();
    Internal<T> = |r| one_of!(r: Internal::Unit, Internal::Holding { held: draw(r) }),
        |it| if let Internal::Holding { held } = it { held.forget() };
    Adjacent<T> = |r| one_of!(r: Adjacent::Unit, Adjacent::Holding(draw(r)), Adjacent::Pair(1, 2), Adjacent::Named { number: 3 }),
        |it| if let Adjacent::Holding(held) = it { held.forget() };
    Untagged<T> = |r| one_of!(r: Untagged::Number(draw(r)), Untagged::Holding { held: draw(r) }),
        |it| if let Untagged::Holding { held } = it { held.forget() };
}

/// Sends values one behind another, as a frame holds them.
fn check<T: Animal>() {
    let mut random = Rng::with_seed(1);
    let values: Vec<T> = (0..60).map(|_| draw(&mut random)).collect();
    let encoded = |value| encode(value).unwrap_or_else(|error| panic!("{value:?}: {error}"));
    let bytes: Vec<_> = values.iter().flat_map(encoded).collect();
    let mut rest = &bytes[..];
    for mut value in values {
        value.forget();
        assert_eq!(decode::<T>(&mut rest), Ok(value), "{}", std::any::type_name::<T>());
    }
    assert!(rest.is_empty());
}

#[test]
fn every_attribute_arrives_alone_and_in_collections() {
    macro_rules! each {
        ($($ty:ty)*) => {$(
            check::<$ty>();
            check::<HashMap<u32, Vec<Option<Clear<$ty>>>>>();
            check::<(Adjacent<$ty>, Value)>();
        )*};
    }
    each!(Plain Order Aliased OneWay SkipIf NoDefault Unsent Unread Crossed Trailing Renamed RenamedVariants);
    each!(Loose Lenient Numbered Value IpAddr);
    check::<Vec<Mismatched>>();
    check::<Converted>();
    check::<Optional>();
}

#[test]
fn attributes_arrive_inside_types_that_serde_buffers() {
    macro_rules! each {
        ($($ty:ty)*) => {$(
            check::<Flat<$ty>>();
            check::<Internal<Untagged<$ty>>>();
        )*};
    }
    each!(Plain Order SkipIf Unsent Crossed Cached Loose Value IpAddr);
    check::<Flat<NoDefault>>();
    check::<Internal<NoDefault>>();
    check::<Untagged<Flat<Adjacent<Internal<Unread>>>>>();
}

fn is_refused<T: Wire>(value: T, words: &str) {
    let Err(Error::Encode(cause)) = encode(&value) else { panic!("it was sent, in spite of {words:?}") };
    assert!(cause.contains(std::any::type_name::<T>()) && cause.contains(words), "{cause}");
}

#[test]
fn what_cannot_travel_is_refused_by_name() {
    types! {
        struct Needed { #[serde(skip_serializing)] secret: u32 }
        struct Odd { #[serde(skip_serializing_if = "is_seven")] number: u32 }
        struct Shifted(#[serde(default, skip_serializing_if = "Vec::is_empty")] Vec<u32>, #[serde(default)] Vec<u32>);
        struct Twice(
            #[serde(default, skip_serializing_if = "Option::is_none")] Option<u32>,
            #[serde(default, skip_serializing_if = "Option::is_none")] Option<u32>,
        );
        #[serde(untagged)]
        enum Wider { Full { id: u32, limit: Option<u32> }, Short { id: u32 } }
        struct Extra(#[serde(skip_deserializing)] u32, u32);
        struct Both { #[serde(rename(serialize = "x"))] renamed: Option<u32>, #[serde(skip_deserializing)] unread: u32 }
        #[serde(untagged)]
        enum Real { Float { value: f64 }, Whole { value: i64 } }
        #[serde(untagged)]
        enum Shadowed { Narrow(u32), Wide(u64), Short { x: u32 }, Long { x: u32, y: u32 } }
    }
    fn is_seven(number: &u32) -> bool {
        *number == 7
    }

    // Values that can travel come first, in case they prove too much.
    check::<OneWay>();
    assert!(
        encode(&Odd { number: 1 }).and(encode(&Shifted(vec![1], vec![]))).and(encode(&Shadowed::Wide(1 << 40))).is_ok()
    );
    is_refused(OneWay::Out(1), "Out");
    is_refused(OneWay::In(1), "In");
    is_refused(Needed { secret: 1 }, "`secret`");
    is_refused(Odd { number: 7 }, "default");
    is_refused(Shifted(vec![], vec![7, 0]), "another value");
    is_refused(Twice(None, Some(2)), "another value");
    is_refused(Wider::Short { id: 1 }, "untagged");
    is_refused(Extra(1, 2), "more fields");
    is_refused(vec![Shadowed::Wide(5)], "untagged");
    is_refused(Both { renamed: Some(1), unread: 7 }, "`alias`");
    is_refused(Real::Whole { value: 5 }, "untagged");
    is_refused(Internal::Holding { held: [Shadowed::Wide(1 << 40), Shadowed::Wide(5)] }, "untagged");
    is_refused(Untagged::Holding { held: Shadowed::Long { x: 1, y: 2 } }, "untagged");
    is_refused(Shadowed::Long { x: 1, y: 2 }, "untagged");
}

#[test]
fn plain_types_need_a_trial_only_for_what_is_new() {
    let mut random = Rng::with_seed(2);
    let mut values = std::iter::repeat_with(|| draw::<HashMap<u32, Plain>>(&mut random));
    assert!(values.by_ref().take(200).all(|value| encode(&value).unwrap()[0] == COMPACT));
    assert!(values.take(200).all(|value| Step::Compact.take(&value, &mut Vec::new())));
}

#[test]
fn a_long_value_is_right_even_if_its_start_is_no_fair_sample() {
    types! {
        #[serde(try_from = "(usize, Vec<u32>)")]
        struct Counted(usize, Vec<u32>);
    }
    impl TryFrom<(usize, Vec<u32>)> for Counted {
        type Error = &'static str;

        fn try_from((len, items): (usize, Vec<u32>)) -> Result<Self, Self::Error> {
            if items.len() == len { Ok(Self(len, items)) } else { Err("a wrong count") }
        }
    }

    let orders = Vec::from_iter((0..50_000).map(|at| (at == 49_000).then_some(Order::Deposit(5))));
    assert_eq!(decode_whole(&encode(&orders).unwrap()), Ok(orders));
    let (counted, long) = (Counted(50_000, vec![1; 50_000]), (vec![0.5; 50_000], "é".repeat(50_000)));
    let bytes = [encode(&counted).unwrap(), encode(&long).unwrap()];
    assert_eq!((bytes[0][0], bytes[1][0]), (COMPACT, COMPACT));
    assert_eq!((decode_whole(&bytes[0]), decode_whole(&bytes[1])), (Ok(counted), Ok(long)));
}

#[test]
fn damaged_descriptions_are_refused_or_harmless() {
    type Mixed = (Adjacent<Renamed>, Flat<Loose>, Order, Trailing);
    let r = &mut Rng::with_seed(3);
    let samples = [(); 8].map(|()| encode::<Mixed>(&(draw(r), draw(r), draw(r), draw(r))).unwrap());
    let mut refused = 0;
    lamellae_core::fuzz::fuzz(&samples, 3000, |bytes| refused += usize::from(decode_whole::<Mixed>(bytes).is_err()));
    assert!(refused > 1000, "only {refused} were refused");
}
