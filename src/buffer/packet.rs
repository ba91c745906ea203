//! The representation of a mapped row in the buffer. The reader's mapper packs it, and the sender's mapper unpacks it.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

use crate::contracts::{
    EncodedRow, Encoder, Field, KeyFields, Mapper, Request, RequiredColumns, Resource, RowValidator, TargetConfig,
    WriteScope,
};
use crate::diagnostics::{Result, text};
use crate::row::{Batch, Row, RowId, RowVersion, Schema, ValueKind};
use crate::state::is_replayed;

/// The size of a message in addition to its packet: header names, the listener name and the record framing.
const MESSAGE_OVERHEAD: usize = 512;
/// The columns of a sender's row and its dead letters. `encoding` is `base64` if the route or body is not UTF-8.
const COLUMNS: [&str; 5] = ["id", "key", "route", "body", "encoding"];
const ID_BYTES: usize = size_of::<u128>();

/// An encoded row with the metadata that its message carries.
pub struct Packet<'a> {
    /// Stable across repeated reads, writes and deliveries of the row.
    pub id: u128,
    pub key: Option<u64>,
    pub version: Option<RowVersion>,
    /// True if the row has two independent keys. No partitioning preserves both orders, so it uses one partition.
    pub needs_total_order: bool,
    pub location: &'a str,
    pub route: &'a [u8],
    pub body: &'a [u8],
}

/// The packed form, which exists only in memory, is the route, the body, the location and this trailer.
type Trailer = [[u8; 8]; 10];

impl<'a> Packet<'a> {
    /// Parses the output of `PackingEncoder`. Panics on any other input.
    pub fn from_bytes(packet_bytes: &'a [u8]) -> Self {
        let (remainder, trailer) = packet_bytes.split_at(packet_bytes.len() - size_of::<Trailer>());
        let read_field = |index: usize| u64::from_le_bytes(trailer.as_chunks().0[index]);
        let (route, remainder) = remainder.split_at(read_field(4) as usize);
        let (body, location) = remainder.split_at(remainder.len() - read_field(5) as usize);
        Self {
            id: u128::from(read_field(0)) << 64 | u128::from(read_field(1)),
            key: (read_field(2) == 1).then(|| read_field(3)),
            version: (read_field(6) == 1).then(|| RowVersion { key: read_field(7), id: read_field(8) }),
            needs_total_order: read_field(9) == 1,
            location: str::from_utf8(location).unwrap_or_default(),
            route,
            body,
        }
    }

    /// Returns the schema of the rows that `append_to_batch` builds.
    pub fn build_schema() -> Schema {
        Schema::from_names(COLUMNS)
    }

    /// Appends the packet's values to the current row of `batch`.
    pub fn append_to_batch(&self, batch: &mut Batch) {
        use std::fmt::Write;
        batch.push_formatted_value(ValueKind::Text, |text| _ = write!(text, "{:032x}", self.id));
        match self.key {
            Some(key) => batch.push_formatted_value(ValueKind::Text, |text| _ = write!(text, "{key:016x}")),
            None => batch.push(ValueKind::Null, ""),
        }
        if let (Ok(route), Ok(body)) = (str::from_utf8(self.route), str::from_utf8(self.body)) {
            [route, body].into_iter().for_each(|text| batch.push(ValueKind::Text, text));
        } else {
            [self.route, self.body].into_iter().for_each(|bytes| batch.push(ValueKind::Text, &STANDARD.encode(bytes)));
            batch.push(ValueKind::Text, "base64");
        }
    }
}

/// Wraps the real target's mapper, and converts each encoded row to a packet.
pub struct PackingMapper {
    pub mapper: Arc<dyn Mapper>,
    pub max_message_bytes: usize,
}

impl Mapper for PackingMapper {
    fn get_required_columns(&self) -> RequiredColumns {
        self.mapper.get_required_columns()
    }

    fn bind_schema(&self, schema: &Schema) -> Result<Box<dyn Encoder>> {
        let has_unordered_resource = self.get_resource().is_some_and(|resource| !resource.is_ordered);
        Ok(Box::new(PackingEncoder {
            encoder: self.mapper.bind_schema(schema)?,
            max_message_bytes: self.max_message_bytes,
            has_unordered_resource,
        }))
    }

    fn get_resource(&self) -> Option<Resource> {
        self.mapper.get_resource()
    }
}

struct PackingEncoder {
    encoder: Box<dyn Encoder>,
    max_message_bytes: usize,
    has_unordered_resource: bool,
}

impl Encoder for PackingEncoder {
    fn get_column_indexes(&self) -> Vec<usize> {
        self.encoder.get_column_indexes()
    }

    fn encode_row(&self, row: Row, output: &mut Vec<u8>) -> Result<EncodedRow, String> {
        let start = output.len();
        let EncodedRow { key, route_length } = self.encoder.encode_row(row, output)?;
        let location = row.format_location();
        output.extend_from_slice(location.as_bytes());
        let (id_high, id_low) = ((row.get_id() >> 64) as u64, row.get_id() as u64);
        let version = row.get_metadata().version;
        let needs_total_order = self.has_unordered_resource || (version.is_some() && key.is_some());
        let (row_key, version_id) = version.map_or((0, 0), |version| (version.key, version.id));
        let key = key.or(version.map(|version| version.key));
        let numbers = [
            id_high,
            id_low,
            key.is_some().into(),
            key.unwrap_or(0),
            route_length as u64,
            location.len() as u64,
            version.is_some().into(),
            row_key,
            version_id,
            needs_total_order.into(),
        ];
        let trailer: Trailer = numbers.map(u64::to_le_bytes);
        output.extend_from_slice(trailer.as_flattened());
        match output.len() - start + MESSAGE_OVERHEAD {
            size if size > self.max_message_bytes => {
                Err(format!("its message size ({}) exceeds `maxMessageSize`", text::format_count(size as u64, "byte")))
            }
            _ => Ok(EncodedRow { key, route_length: 0 }),
        }
    }
}

/// Restores the route and the body, and prefixes the body with the row's key for `replace_idempotency_key`.
/// Any producer can write to the topic, so a row is sent only if this target's own mapper could have produced it.
pub struct UnpackingMapper {
    resource: Option<Resource>,
    target: Arc<dyn TargetConfig>,
}

impl UnpackingMapper {
    /// `mapper` is the one that encoded the packets.
    pub fn new(mapper: &dyn Mapper, target: Arc<dyn TargetConfig>) -> Self {
        let convert_key = |key: KeyFields| {
            let column = if key.extract_from_route.is_some() { "route" } else { "key" };
            KeyFields { fields: vec![Field::Name(column.to_owned())], normalize: key.extract_from_route, ..key }
        };
        let resource = mapper.get_resource().map(|resource| Resource {
            primary_key: convert_key(resource.primary_key),
            secondary_key: resource.secondary_key.map(convert_key),
            qualifiers: resource.qualifiers.map(convert_key),
            is_ordered: resource.is_ordered,
            // A message does not record which of the source's columns were NULL.
            write_scope: match resource.write_scope {
                WriteScope::Entire => WriteScope::Entire,
                WriteScope::Columns | WriteScope::Unknown => WriteScope::Unknown,
            },
        });
        Self { resource, target }
    }
}

impl Mapper for UnpackingMapper {
    fn get_resource(&self) -> Option<Resource> {
        self.resource.clone()
    }

    fn get_required_columns(&self) -> RequiredColumns {
        RequiredColumns::default()
    }

    fn bind_schema(&self, schema: &Schema) -> Result<Box<dyn Encoder>> {
        schema.validate_index(COLUMNS.len() - 1)?;
        Ok(Box::new(UnpackingEncoder { validate_row: self.target.build_row_validator() }))
    }
}

struct UnpackingEncoder {
    validate_row: RowValidator,
}

impl Encoder for UnpackingEncoder {
    fn get_column_indexes(&self) -> Vec<usize> {
        (0..COLUMNS.len()).collect()
    }

    fn encode_row(&self, row: Row, output: &mut Vec<u8>) -> Result<EncodedRow, String> {
        let [id, key, route, body, encoding] = std::array::from_fn(|column| row.get(column).text);
        let append_decoded = |text: &str, output: &mut Vec<u8>| {
            if !encoding.is_empty() {
                return STANDARD.decode_vec(text, output).map_err(|error| error.to_string());
            }
            output.extend_from_slice(text.as_bytes());
            Ok(())
        };
        let start = output.len();
        append_decoded(route, output)?;
        let route_length = output.len() - start;
        // A replayed row gets a new idempotency key, so that the API does not discard it as a duplicate.
        let replay_id: RowId = if is_replayed(row.get_id()) { row.get_id() } else { 0 };
        let parts = [xxh3_128(id.as_bytes()), xxh3_128(route.as_bytes()), xxh3_128(body.as_bytes()), replay_id];
        output.extend_from_slice(&xxh3_128(parts.map(u128::to_le_bytes).as_flattened()).to_le_bytes());
        append_decoded(body, output)?;
        let (route, remainder) = output[start..].split_at(route_length);
        (self.validate_row)(route, &remainder[ID_BYTES..])
            .map_err(|cause| format!("the message was not mapped for this target: {cause}"))?;
        Ok(EncodedRow { key: u64::from_str_radix(key, 16).ok(), route_length })
    }
}

/// Replaces the idempotency key, which depends on the sender and on offsets, with a hash of the rows' own keys.
pub fn replace_idempotency_key(mut request: Request) -> Request {
    request.idempotency_key = 0;
    for body in &mut request.bodies {
        let key: Bytes = body.split_to(ID_BYTES);
        request.idempotency_key = xxh3_128(&[&request.idempotency_key.to_le_bytes(), &key[..]].concat());
    }
    request
}

/// Returns the id for a row's message. It depends on `seed`, so it changes when the listener is rewound.
pub fn compute_message_id(id: RowId, seed: u64) -> u128 {
    xxh3_128_with_seed(&id.to_le_bytes(), seed)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::row::{Numbering, Origin};

    struct BinaryEncoder;

    impl Encoder for BinaryEncoder {
        fn get_column_indexes(&self) -> Vec<usize> {
            Vec::new()
        }

        fn encode_row(&self, _: Row, output: &mut Vec<u8>) -> Result<EncodedRow, String> {
            output.extend_from_slice(b"/\0\xffbody");
            Ok(EncodedRow { key: Some(0), route_length: 2 })
        }
    }

    #[test]
    fn non_utf8_route_and_body_round_trip() {
        let origin = Origin { name: "ç.csv".into(), numbering: Numbering::Counted("line".into()) };
        let mut batch = Batch::new(Arc::new(Packet::build_schema()), Arc::new(origin));
        batch.end_row(RowId::MAX / 3, 7);
        let (mut packet_bytes, mut output) = (Vec::new(), Vec::new());
        PackingEncoder { encoder: Box::new(BinaryEncoder), max_message_bytes: 1000, has_unordered_resource: false }
            .encode_row(batch.get_row(0), &mut packet_bytes)
            .unwrap();
        let packet = Packet::from_bytes(&packet_bytes);
        assert_eq!((packet.id, packet.location), (RowId::MAX / 3, "ç.csv line 7"));
        packet.append_to_batch(&mut batch);
        batch.end_row(1, 0);
        let encoder = UnpackingEncoder { validate_row: Box::new(|_, _| Ok(())) };
        let EncodedRow { key, route_length } = encoder.encode_row(batch.get_row(1), &mut output).unwrap();
        assert_eq!(
            (key, &output[..route_length], &output[route_length + ID_BYTES..]),
            (Some(0), &b"/\0"[..], &b"\xffbody"[..])
        );
    }
}
