//! Kinds of value that several of the manifest's tables have.

use std::{fmt, marker::PhantomData};

use kbundle_bundles::{Audience, names};
use serde::{
    Deserialize, Deserializer,
    de::{self, value::MapAccessDeserializer},
};
use toml::Spanned;

use crate::{Error, Source, inventory::Role, limits::AUDIENCE};

pub type Text = Spanned<String>;

/// A table, or a string that stands for its one required key.
pub enum TextOr<T> {
    Text(String),
    Table(T),
}

// By hand, because an untagged enum would hide which key of the table is wrong.
impl<'de, T: Deserialize<'de>> Deserialize<'de> for TextOr<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor<T>(PhantomData<T>);
        impl<'de, T: Deserialize<'de>> de::Visitor<'de> for Visitor<T> {
            type Value = TextOr<T>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a string or a table")
            }

            fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
                Ok(TextOr::Text(text.to_owned()))
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
                T::deserialize(MapAccessDeserializer::new(map)).map(TextOr::Table)
            }
        }
        deserializer.deserialize_any(Visitor(PhantomData))
    }
}

/// Converts a value, pointing at it if that fails.
pub fn check<T, U>(
    source: &Source,
    value: Spanned<T>,
    convert: impl FnOnce(T) -> Result<U, String>,
) -> Result<U, Error> {
    let span = value.span();
    convert(value.into_inner()).map_err(|message| source.error(span, message))
}

pub fn audience(only: Option<Vec<String>>) -> Result<Audience, String> {
    if only.as_ref().is_some_and(Vec::is_empty) {
        return Err("`only` names no role or group; leave it out to reach every host".to_owned());
    } else if only.as_ref().is_some_and(|it| it.len() > AUDIENCE) {
        return Err(format!(
            "`only` is over the limit of {AUDIENCE} names; give those hosts one group"
        ));
    }
    let only = only.into_iter().flatten().map(|name| {
        names::WORD.check(&name)?;
        Ok(Role::try_from(name.clone()).map_or(name, |role| role.to_string()))
    });
    Ok(Audience(only.collect::<Result<_, String>>()?))
}
