//! Measures a text as it is written, and stops at the first excess.
//!
//! `yaml_serde` scans a whole document before it looks at the nesting, in time that grows with the square of the depth.
//! It does not expose its parser's events, so this calls the same parser itself.
#![allow(unsafe_code)]

use std::{ffi::CStr, mem::MaybeUninit, ptr, slice};

use libyaml_rs::{
    yaml_encoding_t, yaml_event_delete, yaml_event_t, yaml_event_type_t as Kind,
    yaml_parser_delete, yaml_parser_initialize, yaml_parser_parse, yaml_parser_set_encoding,
    yaml_parser_set_input_string, yaml_parser_t,
};

use crate::{Budget, DEPTH, Error};

#[derive(Default)]
pub struct Found {
    pub has_aliases: bool,
    /// In bytes, of whatever could be one.
    pub longest_number: usize,
}

struct Event<'a> {
    kind: Kind,
    /// A scalar's.
    text: &'a [u8],
    tag: &'a [u8],
}

pub fn measure(bytes: &[u8], budget: &mut Budget) -> Result<Found, Error> {
    let (mut depth, mut found) = (0, Found::default());
    each_event(bytes, |Event { kind, text, tag }| {
        match kind {
            Kind::YAML_SEQUENCE_START_EVENT | Kind::YAML_MAPPING_START_EVENT => depth += 1,
            Kind::YAML_SEQUENCE_END_EVENT | Kind::YAML_MAPPING_END_EVENT => {
                depth -= 1;
                return Ok(());
            }
            Kind::YAML_ALIAS_EVENT => found.has_aliases = true,
            Kind::YAML_SCALAR_EVENT => {}
            _ => return Ok(()),
        }
        if text
            .iter()
            .all(|it| it.is_ascii_hexdigit() || b"+-.xo".contains(it))
        {
            found.longest_number = found.longest_number.max(text.len());
        }
        match depth > DEPTH {
            true => Err(Error::TooDeep),
            false => budget.spend(text.len() + tag.len()),
        }
    })?;
    Ok(found)
}

/// Gives each event up to the end, or to a syntax error.
fn each_event(
    bytes: &[u8],
    mut visit: impl FnMut(Event) -> Result<(), Error>,
) -> Result<(), Error> {
    let (mut parser, mut event) = (
        MaybeUninit::<yaml_parser_t>::uninit(),
        MaybeUninit::<yaml_event_t>::uninit(),
    );
    let (parser, event) = (parser.as_mut_ptr(), event.as_mut_ptr());
    let (mut result, mut kind) = (Ok(()), Kind::YAML_NO_EVENT);
    // SAFETY: the parser is initialised before its use, never moves, and is deleted while `bytes` lives. An event is read only
    // after the parser has filled it, as the variant that its kind names. It is deleted once, after `visit` has returned.
    unsafe {
        if !yaml_parser_initialize(parser).ok {
            return Err(Error::TooLarge);
        }
        // As the reader does, so that both see the same events.
        yaml_parser_set_encoding(parser, yaml_encoding_t::YAML_UTF8_ENCODING);
        yaml_parser_set_input_string(parser, bytes.as_ptr(), bytes.len() as u64);
        while result.is_ok()
            && kind != Kind::YAML_STREAM_END_EVENT
            && yaml_parser_parse(parser, event).ok
        {
            kind = (*event).type_;
            let data = &(*event).data;
            let (text, tag): (&[u8], _) = match kind {
                Kind::YAML_SCALAR_EVENT => (
                    slice::from_raw_parts(data.scalar.value, data.scalar.length as usize),
                    data.scalar.tag,
                ),
                Kind::YAML_SEQUENCE_START_EVENT => (&[], data.sequence_start.tag),
                Kind::YAML_MAPPING_START_EVENT => (&[], data.mapping_start.tag),
                _ => (&[], ptr::null_mut()),
            };
            let tag = if tag.is_null() {
                &[]
            } else {
                CStr::from_ptr(tag.cast()).to_bytes()
            };
            result = visit(Event { kind, text, tag });
            yaml_event_delete(event);
        }
        yaml_parser_delete(parser);
    }
    result
}
