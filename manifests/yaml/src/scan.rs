//! Measures a text as it is written, and stops at the first excess.
//!
//! `yaml_serde` scans a whole document before it looks at the nesting, in time that grows with the square of the depth.
//! It does not expose its parser's events, so this calls the same parser itself.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use libyaml_rs::{
    yaml_event_delete, yaml_event_t, yaml_event_type_t as Kind, yaml_parser_delete,
    yaml_parser_initialize, yaml_parser_parse, yaml_parser_set_input_string, yaml_parser_t,
};

use crate::{Budget, DEPTH, Error};

pub enum Aliases {
    None,
    Some,
}

pub fn measure(bytes: &[u8], budget: &mut Budget) -> Result<Aliases, Error> {
    let (mut depth, mut aliases) = (0, Aliases::None);
    each_event(bytes, |kind, length| {
        match kind {
            Kind::YAML_SEQUENCE_START_EVENT | Kind::YAML_MAPPING_START_EVENT => depth += 1,
            Kind::YAML_SEQUENCE_END_EVENT | Kind::YAML_MAPPING_END_EVENT => {
                depth -= 1;
                return Ok(());
            }
            Kind::YAML_ALIAS_EVENT => aliases = Aliases::Some,
            Kind::YAML_SCALAR_EVENT => {}
            _ => return Ok(()),
        }
        if depth > DEPTH {
            Err(Error::TooDeep)
        } else {
            budget.spend(length)
        }
    })?;
    Ok(aliases)
}

/// Gives each event's kind, and a scalar's length, up to the end or to a syntax error.
fn each_event(
    bytes: &[u8],
    mut visit: impl FnMut(Kind, usize) -> Result<(), Error>,
) -> Result<(), Error> {
    let (mut parser, mut event) = (
        MaybeUninit::<yaml_parser_t>::uninit(),
        MaybeUninit::<yaml_event_t>::uninit(),
    );
    let (parser, event) = (parser.as_mut_ptr(), event.as_mut_ptr());
    let mut result = Ok(());
    // SAFETY: the parser is initialised before its use, never moves, and is deleted while `bytes` lives. An event is read only
    // after the parser has filled it, as the variant that its kind names, and is then deleted once.
    unsafe {
        if !yaml_parser_initialize(parser).ok {
            return Err(Error::TooLarge);
        }
        yaml_parser_set_input_string(parser, bytes.as_ptr(), bytes.len() as u64);
        while result.is_ok() && yaml_parser_parse(parser, event).ok {
            let kind = (*event).type_;
            let length = if kind == Kind::YAML_SCALAR_EVENT {
                (*event).data.scalar.length
            } else {
                0
            };
            yaml_event_delete(event);
            if kind == Kind::YAML_STREAM_END_EVENT {
                break;
            }
            result = visit(kind, length as usize);
        }
        yaml_parser_delete(parser);
    }
    result
}
