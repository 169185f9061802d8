//! The schemas of values that are read as any TOML, and checked afterwards for better messages.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

use crate::Check;

macro_rules! shapes {
    ($($name:ident $schema:tt)*) => {$(
        pub struct $name;

        impl JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    )*};
}

shapes! {
    AnyTable {"type": "object"}
    CheckName {"enum": (Check::waivable_names())}
    FlagTable {
        "description": "Flags, without their dashes.",
        "type": "object",
        "additionalProperties": {"type": ["string", "integer", "boolean"]}
    }
    FormatVersion {"description": "The version of this file's format.", "enum": [1]}
    Moment {"enum": ["before-prepare", "after-join"]}
    OneOrMore {"type": ["string", "array"], "items": {"type": "string"}}
    Only {"description": "The roles and groups of hosts that get it.", "type": "array", "items": {"type": "string"}, "minItems": 1}
    PerFamily {
        "description": "One, or two for dual stack.",
        "type": ["string", "array"],
        "items": {"type": "string"},
        "minItems": 1,
        "maxItems": 2
    }
    PlatformName {"enum": ["linux/amd64", "linux/arm64", "amd64", "arm64"]}
    RoleName {"anyOf": [{"enum": ["control-plane", "worker"]}, {"description": "Other spellings, such as \"master\".", "type": "string"}]}
    SecretSource {
        "description": "\"prompt\", or a table with env or file; never the secret itself.",
        "anyOf": [
            {"enum": ["prompt"]},
            {
                "type": "object",
                "minProperties": 1,
                "maxProperties": 1,
                "patternProperties": {"^(env|file)$": {"type": "string"}},
                "additionalProperties": false
            }
        ]
    }
    TextOrFalse {"type": ["string", "boolean"]}
}

#[derive(JsonSchema)]
#[serde(untagged)]
#[allow(dead_code, reason = "only its schema is used")]
pub enum Either<A, B> {
    One(A),
    Other(B),
}

pub type TextOr<T> = Either<String, T>;
