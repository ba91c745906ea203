//! Selects the sheets of a workbook that are read.

use super::decoder::Workbook;
use super::sheet::Sheet;
use crate::codecs::expected_columns::ExpectedColumns;
use crate::codecs::header::{self, Header, SAMPLE_ROWS};
use crate::codecs::options::{Options, SheetReference, SheetSelection};
use crate::codecs::position::ParsingRules;
use crate::codecs::titles::find_header_index;
use crate::contracts::TransformChain;
use crate::diagnostics::{Error, Result, text};
use crate::row::fold_name;

fn format_sheet_names<'a>(names: impl Iterator<Item = &'a String>) -> String {
    let quoted_names: Vec<String> = names.map(|name| format!("\"{name}\"")).collect();
    text::truncate_text(&quoted_names.join(", "), 2000).into_owned()
}

/// The classification of a sheet by its first rows.
enum SheetContent {
    Empty,
    HeaderOnly,
    Rows,
    /// The transform chain rejects the columns. `match_count` of the mapped names are present.
    Incompatible {
        match_count: usize,
        error: Error,
    },
}

fn inspect_sheet(
    workbook: &mut Workbook,
    index: usize,
    options: &Options,
    chain: &TransformChain,
    rules: ParsingRules,
) -> Result<SheetContent> {
    let location = format!("sheet \"{}\"", workbook.sheet_names[index]);
    let read_first_rows = |mut sheet: Sheet| {
        Ok((header::read_sample(&mut sheet, SAMPLE_ROWS)?, header::read_sample(&mut sheet, 1)?.is_empty()))
    };
    let (sample, is_at_end) = workbook
        .open_sheet(index, options.skip_lines)
        .and_then(read_first_rows)
        .map_err(|error| error.with_location(&location))?;
    if sample.is_empty() {
        return Ok(SheetContent::Empty);
    }
    Ok(match Header::from_sample(&sample, options, chain, rules) {
        Ok(header) if header.row_count == sample.len() && is_at_end => SheetContent::HeaderOnly,
        Ok(_) => SheetContent::Rows,
        Err(error) => {
            let expected_columns = ExpectedColumns::new(&chain.get_required_columns(), options);
            let (_, match_count) = expected_columns.find_best_match(&sample);
            // A sheet with an ambiguous header may contain the rows, so it is not skipped.
            if rules == ParsingRules::Current
                && match_count == expected_columns.get_name_count()
                && find_header_index(&sample, &expected_columns, options, rules).is_err()
            {
                return Err(error.with_location(location));
            }
            SheetContent::Incompatible { match_count, error: error.with_location(location) }
        }
    })
}

/// Returns the indexes of the sheets to read, whose headers `chain` accepts, and a message on any skipped sheets.
pub fn select_sheets(
    workbook: &mut Workbook,
    options: &Options,
    chain: &TransformChain,
    rules: ParsingRules,
) -> Result<(Vec<usize>, Option<String>)> {
    let selection = &options.sheet_selection;
    let mut candidates: Vec<usize> = match selection {
        SheetSelection::Explicit(references) => {
            references.iter().map(|sheet| resolve_index(sheet, &workbook.sheet_names)).collect::<Result<_>>()?
        }
        _ => (0..workbook.sheet_names.len()).collect(),
    };
    candidates.sort_unstable();
    candidates.dedup();
    let (mut selected_indexes, mut incompatible_sheets, mut has_header_only_sheet) = (Vec::new(), Vec::new(), false);
    for index in candidates {
        match inspect_sheet(workbook, index, options, chain, rules)? {
            SheetContent::Rows => selected_indexes.push(index),
            SheetContent::Empty => {}
            SheetContent::HeaderOnly => has_header_only_sheet = true,
            SheetContent::Incompatible { match_count, error } => incompatible_sheets.push((index, match_count, error)),
        }
    }
    if let Some((_, match_count, error)) =
        incompatible_sheets.iter().rev().max_by_key(|(_, match_count, _)| *match_count)
    {
        // A requested sheet that nearly matches is an error. An unrelated sheet, such as notes, is skipped.
        let is_error = match selection {
            SheetSelection::Explicit(_) => true,
            SheetSelection::All => *match_count > 0,
            SheetSelection::Automatic => {
                *match_count > 0
                    && *match_count == ExpectedColumns::new(&chain.get_required_columns(), options).get_name_count()
            }
        };
        if is_error || selected_indexes.is_empty() && (*match_count > 0 || !has_header_only_sheet) {
            return Err(error.clone());
        }
    }
    if matches!(selection, SheetSelection::Automatic) && selected_indexes.len() > 1 {
        let names = format_sheet_names(selected_indexes.iter().map(|&index| &workbook.sheet_names[index]));
        return Err(Error::new(
            format!("several sheets contain the mapped columns: {names}"),
            "set `sheet` to the sheet to read, or to `all`",
        ));
    }
    let skipped_names = format_sheet_names(incompatible_sheets.iter().map(|(index, ..)| &workbook.sheet_names[*index]));
    Ok((
        selected_indexes,
        (!skipped_names.is_empty()).then(|| format!("skipped, mapped columns are missing: sheet {skipped_names}")),
    ))
}

fn resolve_index(reference: &SheetReference, names: &[String]) -> Result<usize> {
    let name_match = names.iter().position(|name| fold_name(name) == fold_name(&reference.text));
    let index_match = reference.text.parse().ok().filter(|&index: &usize| index < names.len());
    if reference.is_numeric { index_match.or(name_match) } else { name_match.or(index_match) }.ok_or_else(|| {
        Error::new(
            format!(
                "there is no sheet \"{}\"; the sheets found are {}",
                reference.text,
                format_sheet_names(names.iter())
            ),
            "set `sheet` to one of these names, to a zero-based index, or to `all`",
        )
    })
}
