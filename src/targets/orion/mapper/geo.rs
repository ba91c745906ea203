//! Validates and encodes GeoJSON locations. Orion responds to an invalid location with status 500, which would block
//! the whole batch, so locations are validated before they are sent.

use serde_json::Value;

use crate::row::{Row, typed};

/// Describes the values that `is_location` accepts, for error messages.
pub const EXPECTED_GEOMETRY: &str =
    "a GeoJSON point, line or polygon (or several, or one feature), longitude first and in range";

/// Returns true for a valid geometry, a `Feature` with one, or a `FeatureCollection` with exactly one such feature.
pub fn is_location(value: &Value) -> bool {
    match (value["type"].as_str(), value["features"].as_array().map(Vec::as_slice)) {
        (Some("FeatureCollection"), Some([feature])) => is_geometry(&feature["geometry"]),
        (Some("Feature"), _) => is_geometry(&value["geometry"]),
        _ => is_geometry(value),
    }
}

fn is_geometry(value: &Value) -> bool {
    let coordinates = &value["coordinates"];
    match value["type"].as_str() {
        Some("Point") => is_position(coordinates),
        Some("MultiPoint") => is_array_of(coordinates, 1, is_position),
        Some("LineString") => is_line(coordinates),
        Some("MultiLineString") => is_array_of(coordinates, 1, is_line),
        Some("Polygon") => is_polygon(coordinates),
        Some("MultiPolygon") => is_array_of(coordinates, 1, is_polygon),
        _ => false,
    }
}

fn is_array_of(value: &Value, min_length: usize, predicate: fn(&Value) -> bool) -> bool {
    value.as_array().is_some_and(|items| items.len() >= min_length && items.iter().all(predicate))
}

fn is_position(value: &Value) -> bool {
    let is_in_range = |index: usize, limit: f64| value[index].as_f64().is_some_and(|degrees| degrees.abs() <= limit);
    is_in_range(0, 180.0) && is_in_range(1, 90.0)
}

fn is_line(value: &Value) -> bool {
    is_array_of(value, 2, is_position)
}

fn is_polygon(value: &Value) -> bool {
    let get_coordinates = |position: &Value| (position[0].as_f64(), position[1].as_f64());
    let is_closed = |ring: &Value| {
        ring.as_array().and_then(|ring| ring.last()).map(get_coordinates) == Some(get_coordinates(&ring[0]))
    };
    is_array_of(value, 1, |ring| is_array_of(ring, 4, is_position))
        && value.as_array().into_iter().flatten().all(is_closed)
}

/// Appends a GeoJSON point, or null if the columns `latitude` and `longitude` are both blank.
pub fn write_point(row: Row, latitude: usize, longitude: usize, output: &mut Vec<u8>) -> Result<(), String> {
    if row.read_value(latitude)?.text.trim().is_empty() && row.read_value(longitude)?.text.trim().is_empty() {
        output.extend_from_slice(b"null");
        return Ok(());
    }
    output.extend_from_slice(br#"{"type":"Point","coordinates":["#);
    for (column, limit, name, suffix) in [(longitude, 180.0, "longitude", ","), (latitude, 90.0, "latitude", "]}")] {
        let text = row.read_value(column)?.text;
        let valid_degrees = text.trim().parse::<f64>().ok().filter(|degrees| degrees.abs() <= limit);
        valid_degrees
            .and_then(|_| typed::write_number(output, text))
            .ok_or_else(|| typed::format_type_mismatch(row, column, &format!("a {name} from -{limit} to {limit}")))?;
        output.extend_from_slice(suffix.as_bytes());
    }
    Ok(())
}
