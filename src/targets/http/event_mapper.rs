//! The `event-mapper`: encodes a row as a Herogi event.

use url::Url;

use crate::config::{Section, Setting};
use crate::contracts::{
    BoundField, EncodedRow, Encoder, Field, FieldType, Mapper, RequiredColumns, compute_ordering_key, field,
};
use crate::diagnostics::Result;
use crate::mapping::json;
use crate::row::{Row, Schema};

const CONFIG_EXAMPLE: &str = "event-mapper { sessionId { ... }, scenarios { ... }, name { ... } }";

/// Herogi's endpoint that accepts an event without a `sessionId`.
const V2_PATH: &str = "/v2/event";

/// Maps a row to an event's `sessionId`, scenarios, name and parameters. The `sessionId` is the ordering key.
pub struct EventMapper {
    session: Field,
    is_session_optional: bool,
    scenarios: Vec<Field>,
    name: Field,
    params: Params,
}

enum Params {
    AllExcept(Vec<String>),
    Explicit(Vec<(String, Field)>),
}

impl EventMapper {
    /// Parses the `event-mapper` block of `listener`. `sessionId` is optional if the path of `url` ends in `V2_PATH`.
    pub fn parse(listener: &Section, url: &Url) -> Self {
        let is_session_optional = url.path().trim_end_matches('/').ends_with(V2_PATH);
        let create_empty_field = || Field::Static(String::new());
        let Some(block) = listener.get("event-mapper").require_value(CONFIG_EXAMPLE).get_optional_section() else {
            let params = Params::Explicit(Vec::new());
            return Self {
                session: create_empty_field(),
                is_session_optional,
                scenarios: Vec::new(),
                name: create_empty_field(),
                params,
            };
        };
        let parse_required_field = |key, example| {
            let setting = block.get(key).require_value(example);
            Field::parse(&setting)
                .inspect(|field| reject_blank_value(&setting, field))
                .unwrap_or_else(create_empty_field)
        };
        let scenarios = block.get("scenarios").require_value("scenarios { type = static, values = [welcome] }");
        Self {
            session: match is_session_optional {
                true => Field::parse(&block.get("sessionId")).unwrap_or_else(create_empty_field),
                false => parse_required_field("sessionId", "sessionId { type = name, value = username }"),
            },
            is_session_optional,
            scenarios: parse_scenarios(&scenarios).unwrap_or_default(),
            name: parse_required_field("name", "name { type = static, value = registerEvent }"),
            params: parse_params(&block.get("params")).unwrap_or(Params::AllExcept(Vec::new())),
        }
    }
}

fn reject_blank_value(setting: &Setting, field: &Field) {
    if matches!(field, Field::Static(text) if text.trim().is_empty()) {
        setting.report_error("is empty, so every row would be dead-lettered", "give it a value");
    }
}

fn parse_scenarios(setting: &Setting) -> Option<Vec<Field>> {
    let block = field::parse_typed_block(setting)?;
    let field_type = FieldType::parse(&block.get("type").require_value("type = static"));
    let (value_setting, values_setting) = (block.get("value"), block.get("values"));
    if value_setting.is_set() && values_setting.is_set() {
        value_setting.report_error("conflicts with `values`", "keep one of the two");
    }
    let values =
        if value_setting.is_set() { value_setting } else { values_setting.require_value("values = [welcome]") };
    let (items, field_type) = (values.get_list()?, field_type?);
    if items.is_empty() && field_type != FieldType::Static {
        values.report_error("names no column", "name one, or use type = static to address every scenario");
    }
    Some(
        items
            .iter()
            .filter_map(|item| field_type.parse_field(item).inspect(|field| reject_blank_value(item, field)))
            .collect(),
    )
}

fn parse_params(setting: &Setting) -> Option<Params> {
    let block = setting.get_optional_section()?;
    let (field_type, values, exclude) = (block.get("type"), block.get("values"), block.get("exclude"));
    let default_type = if field_type.is_set() { FieldType::parse(&field_type) } else { Some(FieldType::Name) };
    if exclude.is_set() {
        if values.is_set() {
            exclude.report_error("conflicts with `values`", "keep one: `values` selects columns, `exclude` omits them");
        }
        return exclude.get_text_list().map(Params::AllExcept);
    }
    let values = values.require_value("values { p1 = a_column }");
    if !values.is_object() && values.get_list()?.is_empty() {
        return Some(Params::Explicit(Vec::new()));
    }
    let parse_entry = |(key, value): (&str, Setting)| {
        let field = if value.is_object() { Field::parse(&value) } else { default_type?.parse_field(&value) };
        Some((key.to_owned(), field?))
    };
    Some(Params::Explicit(values.get_entries()?.into_iter().filter_map(parse_entry).collect()))
}

impl Mapper for EventMapper {
    fn get_required_columns(&self) -> RequiredColumns {
        let mut required_columns = RequiredColumns::default();
        [&self.session, &self.name]
            .into_iter()
            .chain(&self.scenarios)
            .for_each(|field| field.register_column(&mut required_columns));
        match &self.params {
            Params::AllExcept(excluded_names) => {
                required_columns = RequiredColumns {
                    sends_all_columns: true,
                    omits_nulls: true,
                    optional_names: excluded_names.clone(),
                    ..required_columns
                };
            }
            Params::Explicit(params) => {
                params.iter().for_each(|(_, field)| field.register_column(&mut required_columns))
            }
        }
        required_columns
    }

    fn bind_schema(&self, schema: &Schema) -> Result<Box<dyn Encoder>> {
        let session = self.session.bind_schema(schema)?;
        let scenarios = self.scenarios.iter().map(|field| field.bind_schema(schema)).collect::<Result<_>>()?;
        let name = self.name.bind_schema(schema)?;
        let params = match &self.params {
            Params::Explicit(params) => params
                .iter()
                .map(|(key, field)| Ok((json::encode_key(key), field.bind_schema(schema)?)))
                .collect::<Result<_>>()?,
            Params::AllExcept(names) => {
                let columns = field::list_remaining_columns(schema, &field::find_columns_by_name(schema, names)?)?;
                columns.into_iter().map(|(key, index)| (json::encode_key(&key), BoundField::Column(index))).collect()
            }
        };
        Ok(Box::new(EventEncoder::new(session, self.is_session_optional, scenarios, name, params)))
    }
}

/// Precomputes the body up to `data` as alternating constant bytes and required columns.
struct EventEncoder {
    session: BoundField,
    is_session_optional: bool,
    required_fields: Vec<(Vec<u8>, BoundField, &'static str)>,
    data_prefix: Vec<u8>,
    params: Vec<(Vec<u8>, BoundField)>,
}

impl EventEncoder {
    fn new(
        session: BoundField,
        is_session_optional: bool,
        scenarios: Vec<BoundField>,
        name: BoundField,
        params: Vec<(Vec<u8>, BoundField)>,
    ) -> Self {
        let mut required_fields = Vec::new();
        let mut constant = br#""scenarioNames":["#.to_vec();
        let mut add_field = |constant: &mut Vec<u8>, field, field_name| match field {
            BoundField::Static(text) => json::write_string(constant, &text),
            column => required_fields.push((std::mem::take(constant), column, field_name)),
        };
        for (index, scenario) in scenarios.into_iter().enumerate() {
            if index > 0 {
                constant.push(b',');
            }
            add_field(&mut constant, scenario, "scenario");
        }
        constant.extend_from_slice(br#"],"eventName":"#);
        add_field(&mut constant, name, "event name");
        constant.extend_from_slice(br#","data":{"#);
        Self { session, is_session_optional, required_fields, data_prefix: constant, params }
    }
}

impl Encoder for EventEncoder {
    fn get_column_indexes(&self) -> Vec<usize> {
        let fields =
            self.required_fields.iter().map(|(_, field, _)| field).chain(self.params.iter().map(|(_, field)| field));
        fields.chain([&self.session]).filter_map(BoundField::get_column_index).collect()
    }

    fn encode_row(&self, row: Row, output: &mut Vec<u8>) -> Result<EncodedRow, String> {
        let session = match self.is_session_optional {
            true => Some(self.session.read_value(row)?.text).filter(|text| !text.trim_start().is_empty()),
            false => Some(self.session.read_required_text(row, "sessionId")?),
        };
        output.push(b'{');
        if let Some(session) = session {
            output.extend_from_slice(br#""sessionId":"#);
            json::write_string(output, session);
            output.push(b',');
        }
        for (constant, field, field_name) in &self.required_fields {
            output.extend_from_slice(constant);
            json::write_string(output, field.read_required_text(row, field_name)?);
        }
        output.extend_from_slice(&self.data_prefix);
        for (key, field) in &self.params {
            json::write_string_member(output, key, field.read_value(row)?);
        }
        output.pop_if(|last_byte| *last_byte == b',');
        output.extend_from_slice(b"}}");
        Ok(EncodedRow { key: session.map(compute_ordering_key), route_length: 0 })
    }
}
