//! Encodes a row as the request that the templates of an `http` target define.
//!
//! The route consists of the row's URL (empty if constant), a line feed, and the values of the row-dependent headers.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::contracts::{
    BoundField, EncodedRow, Encoder, Field, KeyFields, Mapper, RequiredColumns, Resource, WriteScope,
    compute_ordering_key,
};
use crate::diagnostics::Result;
use crate::mapping::{BodyTemplate, BoundBody, BoundHeaders, BoundUrl, HeaderTemplates, UrlTemplate};
use crate::row::{Row, Schema, fold_name};

/// The source of a request's body. `AllColumns` is a JSON object with one key per column.
#[derive(Clone)]
pub enum Body {
    None,
    AllColumns,
    Template(BodyTemplate),
}

/// The URL, header and body templates of an `http` target.
#[derive(Clone)]
pub struct RequestMapper {
    pub url: UrlTemplate,
    pub headers: HeaderTemplates,
    pub body: Body,
    pub should_omit_nulls: bool,
    /// The columns of `orderingKey`. Empty if it is not set.
    pub ordering_key: Vec<String>,
    /// A row is dead-lettered if one of these columns is blank.
    pub required_names: Vec<String>,
    /// `None` unless each request replaces, changes or deletes the resource at its URL.
    pub write_scope: Option<WriteScope>,
}

/// Splits `route` into its URL (`None` if the URL is constant) and its header values.
pub fn split_route(route: &[u8]) -> (Option<&str>, &[u8]) {
    let Some(end) = memchr::memchr(b'\n', route) else { return (None, route) };
    (std::str::from_utf8(&route[..end]).ok().filter(|url| !url.is_empty()), &route[end + 1..])
}

fn extract_url(route: &str) -> String {
    route.split('\n').next().unwrap_or_default().to_owned()
}

fn extract_path(route: &str) -> String {
    route.split(['?', '\n']).next().unwrap_or_default().to_owned()
}

fn build_key_fields(column_names: &[String], extract_from_route: Option<fn(&str) -> String>) -> KeyFields {
    KeyFields { fields: column_names.iter().cloned().map(Field::Name).collect(), normalize: None, extract_from_route }
}

/// True if each of `column_names` refers to the same column as one of `other_names`.
fn is_subset(column_names: &[String], other_names: &[String]) -> bool {
    column_names.iter().all(|name| other_names.iter().any(|other_name| fold_name(name) == fold_name(other_name)))
}

impl Mapper for RequestMapper {
    fn get_required_columns(&self) -> RequiredColumns {
        let other_names = self.headers.get_column_names().chain(&self.ordering_key).chain(&self.required_names);
        let mut required_columns = RequiredColumns {
            names: self.url.get_column_names().iter().chain(other_names).cloned().collect(),
            ..RequiredColumns::default()
        };
        match &self.body {
            Body::None => {}
            Body::AllColumns => {
                (required_columns.sends_all_columns, required_columns.omits_nulls) = (true, self.should_omit_nulls)
            }
            Body::Template(body) => required_columns.names.extend(body.get_column_names().cloned()),
        }
        required_columns
    }

    fn get_resource(&self) -> Option<Resource> {
        let (url_columns, path_columns) = (self.url.get_column_names(), self.url.get_path_column_names());
        let write_scope = self.write_scope.filter(|_| !url_columns.is_empty())?;
        let route_columns: Vec<String> = url_columns.iter().chain(self.headers.get_column_names()).cloned().collect();
        let (ordering_key, has_path_placeholder) = (&self.ordering_key[..], self.url.has_path_placeholder());
        let (address_columns, address_key) = match has_path_placeholder {
            true => (path_columns, build_key_fields(path_columns, Some(extract_path))),
            false => (url_columns, build_key_fields(url_columns, Some(extract_url))),
        };
        // Such an `orderingKey` declares which query and header values select a resource.
        let is_declared = is_subset(address_columns, ordering_key) && is_subset(ordering_key, &route_columns);
        let (key_columns, primary_key, secondary_key) =
            if is_declared || !(has_path_placeholder || ordering_key.is_empty()) {
                // Rows with one URL can have different ordering keys, unless the URL determines the ordering key.
                let is_address_ordered = is_declared || is_subset(ordering_key, url_columns);
                (ordering_key, build_key_fields(ordering_key, None), (!is_address_ordered).then_some(address_key))
            } else {
                (address_columns, address_key, None)
            };
        let is_ordered = match ordering_key {
            [] => has_path_placeholder,
            _ => secondary_key.is_none() && is_subset(ordering_key, key_columns),
        };
        let qualifiers =
            (!is_subset(&route_columns, key_columns)).then(|| build_key_fields(&route_columns, Some(str::to_owned)));
        Some(Resource { primary_key, secondary_key, qualifiers, is_ordered, write_scope })
    }

    fn bind_schema(&self, schema: &Schema) -> Result<Box<dyn Encoder>> {
        let url = Some(self.url.bind_schema(schema)?).filter(|url| !url.get_column_indexes().is_empty());
        Ok(Box::new(RequestEncoder {
            has_route: url.is_some() || self.headers.get_column_names().next().is_some(),
            url,
            headers: self.headers.bind_schema(schema)?,
            body: match &self.body {
                Body::None => None,
                Body::AllColumns => Some(BodyTemplate::from_all_columns(schema, self.should_omit_nulls)?),
                Body::Template(body) => Some(body.bind_schema(schema, self.should_omit_nulls)?),
            },
            ordering_key: self.ordering_key.iter().map(|name| schema.find_column(name)).collect::<Result<_>>()?,
            required_indexes: self.required_names.iter().map(|name| schema.find_column(name)).collect::<Result<_>>()?,
            is_ordered_by_path: self.url.has_path_placeholder(),
        }))
    }
}

struct RequestEncoder {
    has_route: bool,
    url: Option<BoundUrl>,
    headers: BoundHeaders,
    body: Option<BoundBody>,
    ordering_key: Vec<usize>,
    required_indexes: Vec<usize>,
    /// Without `orderingKey`, rows with equal URL paths stay in order, so an older PUT cannot overwrite a newer one.
    is_ordered_by_path: bool,
}

impl Encoder for RequestEncoder {
    fn get_column_indexes(&self) -> Vec<usize> {
        let column_indexes = self
            .url
            .iter()
            .flat_map(BoundUrl::get_column_indexes)
            .chain(&self.ordering_key)
            .chain(&self.required_indexes);
        column_indexes
            .copied()
            .chain(self.headers.get_column_indexes())
            .chain(self.body.iter().flat_map(BoundBody::get_column_indexes))
            .collect()
    }

    fn encode_row(&self, row: Row, output: &mut Vec<u8>) -> Result<EncodedRow, String> {
        for &column in &self.required_indexes {
            BoundField::Column(column).read_required_text(row, "required value")?;
        }
        let url = self.url.as_ref().map(|url| url.render_url(row)).transpose()?.unwrap_or_default();
        let start = output.len();
        if self.has_route {
            output.extend_from_slice(url.as_bytes());
            output.push(b'\n');
            self.headers.render_headers(row, output)?;
        }
        let route_length = output.len() - start;
        if let Some(body) = &self.body {
            body.write_body(row, output)?;
        }
        let key = match self.ordering_key.split_first() {
            Some((&first_column, other_columns)) => {
                let mut key = compute_ordering_key(row.read_value(first_column)?.text);
                for &column in other_columns {
                    key = xxh3_64_with_seed(row.read_value(column)?.text.as_bytes(), key);
                }
                Some(key)
            }
            None => url.split('?').next().filter(|_| self.is_ordered_by_path).map(compute_ordering_key),
        };
        Ok(EncodedRow { key, route_length })
    }
}
