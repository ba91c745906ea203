//! Finds the rows of a `json` file without `recordPath`: its top-level objects, or the one list inside a wrapper.

use super::items::{ItemReader, Selection};
use super::object::ObjectParser;
use super::parser::sample_items;
use super::syntax;
use crate::codecs::document::{Sample, create_ambiguity_error, parse_field_path};
use crate::codecs::position::Boundary;
use crate::codecs::text::TextFile;
use crate::contracts::TransformChain;
use crate::diagnostics::{Error, Result, text};

const MAX_LISTS: usize = 1000;

/// The structure of a file's top-level objects, without descending into lists.
#[derive(Default)]
struct Outline {
    /// The JSON pointer and the sample of each list.
    lists: Vec<(String, Sample)>,
    has_scalars: bool,
    has_top_level_scalars: bool,
    root_count: u64,
}

impl Outline {
    /// Scans the whole file, because a second matching list may be anywhere.
    fn scan_file(text: &TextFile, parser: &ObjectParser, chain: &TransformChain) -> Result<Self> {
        let mut items = ItemReader::new(text, Selection::TOP_LEVEL, Boundary::default())?;
        let (mut outline, mut list_index) = (Self::default(), 0);
        while let Some(token) = items.seek_next_value()? {
            match token {
                _ if items.is_in_array() => {
                    items.frame_value()?;
                    let (_, sample) = &mut outline.lists[list_index];
                    sample.add_record(chain, |columns, buffer| parser.parse_item(&items, columns, buffer).map(Some))?;
                }
                b'[' => {
                    list_index = outline.add_list(items.build_pointer(), chain)?;
                    items.enter_container(token, false)?;
                }
                b'{' => items.enter_container(token, false)?,
                _ => {
                    outline.has_scalars = true;
                    outline.has_top_level_scalars |= items.get_depth() == 1;
                    items.frame_value()?;
                }
            }
        }
        Ok(Self { root_count: items.get_root_count(), ..outline })
    }

    fn add_list(&mut self, pointer: String, chain: &TransformChain) -> Result<usize> {
        if let Some(index) = self.lists.iter().position(|(list_pointer, _)| *list_pointer == pointer) {
            return Ok(index);
        }
        if self.lists.len() == MAX_LISTS {
            let message = format!("the file has more than the limit of {MAX_LISTS} lists to search for the rows");
            return Err(Error::new(message, "set `recordPath`"));
        }
        self.lists.push((pointer, Sample::new(chain)));
        Ok(self.lists.len() - 1)
    }

    fn get_record_lists(&self) -> impl Iterator<Item = &(String, Sample)> {
        self.lists.iter().filter(|(_, sample)| sample.record_count > 0)
    }

    /// Returns the pointers of the lists whose records have the mapped columns.
    fn find_matches(&self, chain: &TransformChain) -> Vec<String> {
        let matches = self.get_record_lists().filter(|(_, sample)| sample.check_columns(chain).is_ok());
        matches.map(|(pointer, _)| pointer.clone()).collect()
    }

    /// Returns the pointer of the list in an export without rows, as in `{"data": [], "meta": {}}`.
    fn find_empty_list(&self) -> Option<&str> {
        let is_empty = |(_, sample): &(String, Sample)| sample.record_count == 0 && sample.first_error.is_none();
        let (pointer, _) = self.lists.first()?;
        (!self.has_top_level_scalars && self.lists.iter().all(is_empty)).then_some(pointer)
    }
}

/// Returns the location of the rows and their sample. Top-level objects with the mapped columns take precedence.
pub fn locate_rows(
    text: &TextFile,
    name: &str,
    parser: &ObjectParser,
    chain: &TransformChain,
) -> Result<(Selection, Sample)> {
    let top_level_sample = sample_items(text, Selection::TOP_LEVEL, parser, chain);
    let mut items = ItemReader::new(text, Selection::TOP_LEVEL, Boundary::default())?;
    if items.seek_next_value()? != Some(b'{') {
        return Ok((Selection::TOP_LEVEL, top_level_sample?));
    }
    let select_list = |pointer: &str| {
        let selection = Selection::Pointer(parse_field_path(pointer).unwrap_or_default());
        Ok((selection.clone(), sample_items(text, selection, parser, chain)?))
    };
    let has_mapped_names = !chain.get_required_columns().names.is_empty();
    let mut error = match top_level_sample {
        Ok(sample) if sample.record_count != 1 => return Ok((Selection::TOP_LEVEL, sample)),
        Ok(sample) => {
            items.frame_value()?;
            reject_column_layout(&String::from_utf8_lossy(items.get_item()), chain)?;
            let outline = Outline::scan_file(text, parser, chain).unwrap_or_default();
            let matches = outline.find_matches(chain);
            // Without mapped names, an object is treated as a wrapper only if the list is its only content.
            if !has_mapped_names
                && !outline.has_scalars
                && let [(pointer, list)] = &outline.lists[..]
                && list.first_error.is_none()
            {
                return select_list(pointer);
            }
            // An object without top-level scalars is probably a wrapper, but unwrapping could drop a row's fields.
            if !has_mapped_names && !outline.has_top_level_scalars && !matches.is_empty() {
                return Err(create_ambiguity_error(&[matches, vec![String::new()]].concat()));
            }
            if let Some(pointer) = matches.first() {
                let message = format!(
                    "{name}: the top-level object is read as one row. Fix: if its list contains the rows, set \
                     `recordPath = \"{pointer}\"`; otherwise set `recordPath = \"\"`"
                );
                tracing::warn!("{}", text::escape_control_characters(&message));
            }
            return Ok((Selection::TOP_LEVEL, sample));
        }
        Err(error) if error.is_transient => return Err(error),
        Err(error) => error,
    };
    let outline = Outline::scan_file(text, parser, chain)?;
    if !has_mapped_names && outline.root_count > 1 {
        return Err(error);
    }
    match &outline.find_matches(chain)[..] {
        [] => {}
        [pointer] => return select_list(pointer),
        pointers => return Err(create_ambiguity_error(pointers)),
    }
    if let Some(pointer) = outline.find_empty_list() {
        return select_list(pointer);
    }
    if let Some((pointer, sample)) = outline.get_record_lists().max_by_key(|(_, sample)| sample.record_count) {
        error = sample
            .check_columns(chain)
            .err()
            .map_or(error, |error| error.with_location(format_args!("the list \"{pointer}\"")));
    }
    error.fix += "; `recordPath` states where the rows are";
    Err(error)
}

/// Fails for a table that is stored by column, as pandas writes it by default: every member of `object` is a
/// container with the same keys.
fn reject_column_layout(object: &str, chain: &TransformChain) -> Result<()> {
    let mut keys_by_member: Vec<Vec<Option<&str>>> = Vec::new();
    _ = syntax::visit_members(object, |_, member| {
        let mut keys = Vec::new();
        _ = syntax::visit_members(member, |key, _| keys.push(key));
        keys_by_member.push(keys);
    });
    let [keys, other_members @ ..] = &keys_by_member[..] else { return Ok(()) };
    let is_row_index = |key: &Option<&str>| key.is_none_or(|key| key.trim_matches('"').parse::<u64>().is_ok());
    let names = chain.get_required_columns().names;
    let maps_top_level_members = !names.is_empty() && names.iter().all(|name| parse_field_path(name).is_none());
    let is_table = !keys.is_empty() && other_members.iter().all(|other_keys| other_keys == keys);
    if is_table && (maps_top_level_members || (!other_members.is_empty() && keys.iter().all(is_row_index))) {
        return Err(Error::new(
            "the JSON is laid out by column: each top-level key contains the values of all rows",
            "export a list of records (in pandas, orient=\"records\"), or set `recordPath = \"\"` if the object is one row",
        ));
    }
    Ok(())
}
