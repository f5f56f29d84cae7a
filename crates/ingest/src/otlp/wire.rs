//! Finds the fields of a protobuf message without decoding them.

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use crate::Unreadable;

/// The number and the bytes of each field that is a message or a string.
pub fn fields(mut message: &[u8]) -> impl Iterator<Item = Result<(u32, &[u8]), Unreadable>> {
    std::iter::from_fn(move || {
        let field = next(&mut message).transpose();
        if let Some(Err(_)) = field {
            message = &[];
        }
        field
    })
}

fn next<'a>(message: &mut &'a [u8]) -> Result<Option<(u32, &'a [u8])>, Unreadable> {
    while !message.is_empty() {
        let (number, kind) = decode_key(message).map_err(bad)?;
        if kind == WireType::LengthDelimited {
            let length =
                usize::try_from(decode_varint(message).map_err(bad)?).unwrap_or(usize::MAX);
            return Ok(Some((
                number,
                message.split_off(..length).ok_or("bad protobuf: it ends within a field")?,
            )));
        }
        skip_field(kind, number, message, DecodeContext::default()).map_err(bad)?;
    }
    Ok(None)
}

/// The fields with one field number.
pub fn repeated(message: &[u8], number: u32) -> impl Iterator<Item = Result<&[u8], Unreadable>> {
    fields(message).filter_map(move |field| {
        field.map(|(own, bytes)| (own == number).then_some(bytes)).transpose()
    })
}

/// The last field with one number, or no bytes if there is none, as protobuf specifies.
pub fn single(message: &[u8], number: u32) -> Result<&[u8], Unreadable> {
    repeated(message, number).last().unwrap_or(Ok(&[]))
}

pub fn bad(error: prost::DecodeError) -> Unreadable {
    error.to_string().into()
}

/// The OTLP messages that hold attributes.
#[derive(Clone, Copy)]
pub enum Shape {
    Span,
    Point,
    Resource,
    Event,
    Link,
    Exemplar,
    Pair,
    Value,
    List,
    Map,
    Plain,
}

/// Whether a message holds few enough messages and strings, at any depth, to be decoded.
pub fn is_modest(message: &[u8], shape: Shape) -> bool {
    // Each of them takes two bytes at least.
    if message.len() <= 2 * super::MAX_VALUES {
        return true;
    }
    let (mut pending, mut count) = (vec![(message, shape)], 0);
    while let Some((message, shape)) = pending.pop() {
        for (number, inner) in fields(message).flatten() {
            use Shape::*;
            let inner_shape = match (shape, number) {
                (Span, 9)
                | (Point | Exemplar, 7)
                | (Resource | Map, 1)
                | (Event, 3)
                | (Link, 4) => Pair,
                (Span, 11) => Event,
                (Span, 13) => Link,
                (Point, 5) => Exemplar,
                (Resource, 3) => Plain,
                (Pair, 2) | (List, 1) => Value,
                (Value, 5) => List,
                (Value, 6) => Map,
                (Plain, _) => {
                    count += 1;
                    continue;
                }
                _ => continue,
            };
            count += usize::from(!matches!((shape, inner_shape), (Pair, Value)));
            if count > super::MAX_VALUES {
                return false;
            }
            pending.push((inner, inner_shape));
        }
    }
    message.len() <= super::MAX_ITEM_BYTES && count <= super::MAX_VALUES
}
