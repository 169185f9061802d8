//! Measures a text with its aliases expanded, without keeping any of it.

use std::fmt;

use serde::de::{
    self, DeserializeSeed, Deserializer, EnumAccess, MapAccess, SeqAccess, VariantAccess, Visitor,
};

use crate::{Budget, Error};

/// The reader does not say how long a number was, so each counts as the `longest_number`.
pub fn measure(bytes: &[u8], longest_number: usize, budget: &mut Budget) -> Result<(), Error> {
    let mut meter = Meter {
        budget,
        longest_number,
        excess: None,
    };
    for document in yaml_serde::Deserializer::from_slice(bytes) {
        if let Err(error) = (&mut meter).deserialize(document) {
            return Err(meter.excess.unwrap_or(error.into()));
        }
    }
    Ok(())
}

struct Meter<'a> {
    budget: &'a mut Budget,
    longest_number: usize,
    excess: Option<Error>,
}

impl Meter<'_> {
    fn spend<E: de::Error>(&mut self, text: usize) -> Result<(), E> {
        self.budget
            .spend(text)
            .map_err(|excess| E::custom(self.excess.insert(excess)))
    }
}

impl<'de> DeserializeSeed<'de> for &mut Meter<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! scalars {
    ($($method:ident($($type:ty)?))*) => {$(
        fn $method<E: de::Error>(self $(, _: $type)?) -> Result<(), E> {
            self.spend(self.longest_number)
        }
    )*};
}

impl<'de> Visitor<'de> for &mut Meter<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    scalars! {
        visit_unit() visit_none() visit_bool(bool) visit_f64(f64)
        visit_i64(i64) visit_u64(u64) visit_i128(i128) visit_u128(u128)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.spend(text.len())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(&mut *self)?.is_some() {}
        self.spend(0)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while entries.next_key_seed(&mut *self)?.is_some() {
            entries.next_value_seed(&mut *self)?;
        }
        self.spend(0)
    }

    /// A value with a tag.
    fn visit_enum<A: EnumAccess<'de>>(self, tagged: A) -> Result<(), A::Error> {
        let ((), value) = tagged.variant_seed(&mut *self)?;
        value.newtype_variant_seed(self)
    }
}
