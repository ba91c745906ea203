//! Converts tiberius's typed values to the text that SQL Server's own tools print.

use std::fmt::Write;

use chrono::{DateTime, FixedOffset, NaiveDate, NaiveDateTime, NaiveTime, SubsecRound};
use tiberius::numeric::Numeric;
use tiberius::{Column, ColumnData, ColumnType, FromSql};

use crate::sources::sql::value::{RawValue, ValueFormat};
use crate::sources::sql::value_type::SliderValueType;

/// tiberius decodes `money` as a float, which cannot represent ten-thousandths at or above this magnitude.
const MIN_INEXACT_MONEY: f64 = (1_u64 << 39) as f64;

/// Returns the value format and the slider value types of `type_name`, such as `decimal(10,2)`.
pub fn classify_type(type_name: &str) -> (ValueFormat, &'static [SliderValueType]) {
    match type_name.split('(').next().unwrap_or_default() {
        "tinyint" | "smallint" | "int" | "bigint" => (ValueFormat::Number, &[SliderValueType::Integer]),
        "decimal" | "numeric" => (ValueFormat::Number, &[SliderValueType::Decimal]),
        "float" => (ValueFormat::Number, &[SliderValueType::Float]),
        "real" | "money" | "smallmoney" => (ValueFormat::Number, &[]),
        "bit" => (ValueFormat::Boolean, &[]),
        "date" => (ValueFormat::DateTime, &[SliderValueType::Date]),
        "datetime" => (ValueFormat::DateTime, &[SliderValueType::Ticks]),
        "datetime2" | "smalldatetime" => (ValueFormat::DateTime, &[SliderValueType::Local]),
        "datetimeoffset" => (ValueFormat::DateTime, &[SliderValueType::Instant]),
        "timestamp" => (ValueFormat::Bits, &[SliderValueType::RowVersion]),
        "json" => (ValueFormat::Json, &[]),
        // A CLR type, such as geography, has an empty `type_name`.
        "binary" | "varbinary" | "image" | "hierarchyid" | "geometry" | "geography" | "" => (ValueFormat::Binary, &[]),
        _ => (ValueFormat::Text, &[]),
    }
}

/// `buffer` receives the text of a non-text value. A value that cannot be decoded becomes `RawValue::Invalid`.
pub fn decode_cell<'a>(column: &Column, data: &'a ColumnData<'static>, buffer: &'a mut String) -> RawValue<'a> {
    decode_value(column, data, buffer).unwrap_or_else(RawValue::Invalid)
}

/// The error is the reason for the row's dead letter.
fn decode_value<'a>(
    column: &Column,
    data: &'a ColumnData<'static>,
    buffer: &'a mut String,
) -> Result<RawValue<'a>, &'static str> {
    use ColumnData as Data;
    buffer.clear();
    let is_money = matches!(column.column_type(), ColumnType::Money | ColumnType::Money4);
    _ = match data {
        Data::String(Some(text)) => return Ok(RawValue::Text(text.as_bytes())),
        Data::Xml(Some(xml)) => return Ok(RawValue::Text(AsRef::<str>::as_ref(&**xml).as_bytes())),
        Data::Binary(Some(bytes)) if column.column_type() == ColumnType::SSVariant => {
            return Ok(RawValue::Binary(bytes));
        }
        // The column's `ValueFormat` distinguishes a rowversion from other binary values.
        Data::Binary(Some(bytes)) => return Ok(RawValue::Text(bytes)),
        Data::Bit(Some(bit)) => write!(buffer, "{}", u8::from(*bit)),
        Data::U8(Some(number)) => write!(buffer, "{number}"),
        Data::I16(Some(number)) => write!(buffer, "{number}"),
        Data::I32(Some(number)) => write!(buffer, "{number}"),
        Data::I64(Some(number)) => write!(buffer, "{number}"),
        Data::F32(Some(number)) => write!(buffer, "{number}"),
        Data::F64(Some(money)) if is_money && money.abs() >= MIN_INEXACT_MONEY => {
            return Err("the money value is too large to be read exactly; select it as CAST(... AS decimal(19, 4))");
        }
        Data::F64(Some(money)) if is_money => write!(buffer, "{money:.4}"),
        Data::F64(Some(number)) => write!(buffer, "{number}"),
        Data::Numeric(Some(number)) => write_decimal(buffer, *number),
        Data::Guid(Some(guid)) => write!(buffer, "{guid:X}"),
        Data::Date(Some(_)) => write!(buffer, "{}", convert_time::<NaiveDate>(data)?),
        Data::Time(Some(_)) => {
            let time = convert_time::<NaiveTime>(data)?.format("%H:%M:%S%.9f").to_string();
            buffer.write_str(time.trim_end_matches('0').trim_end_matches('.'))
        }
        Data::DateTime(Some(_)) => write!(buffer, "{}", convert_time::<NaiveDateTime>(data)?.round_subsecs(3)),
        Data::SmallDateTime(Some(_)) | Data::DateTime2(Some(_)) => {
            write!(buffer, "{}", convert_time::<NaiveDateTime>(data)?)
        }
        Data::DateTimeOffset(Some(_)) => buffer.write_str(&convert_time::<DateTime<FixedOffset>>(data)?.to_rfc3339()),
        _ => return Ok(RawValue::Null),
    };
    Ok(RawValue::Text(buffer.as_bytes()))
}

fn convert_time<'a, T: FromSql<'a>>(data: &'a ColumnData<'static>) -> Result<T, &'static str> {
    T::from_sql(data).ok().flatten().ok_or("the time is out of range")
}

/// tiberius prints a whole number with `.0`.
fn write_decimal(output: &mut String, number: Numeric) -> std::fmt::Result {
    if number.scale() == 0 { write!(output, "{}", number.value()) } else { write!(output, "{number}") }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use ColumnData as Data;
    use tiberius::time::{Date, DateTime, DateTime2, DateTimeOffset, SmallDateTime, Time};

    use super::*;
    use crate::row::{Batch, Numbering, Origin, Schema, ValueKind};
    use crate::sources::sql::value;

    /// 2026-05-01, in days since the year 1 and since 1900.
    const DAYS: (u32, u16) = (739_736, 46_141);

    /// Returns the text of `data` in an event, `None` for NULL, or the decoding error.
    fn format_event_text(type_name: &str, data: Data<'static>) -> Result<Option<String>, String> {
        let column_type = if type_name == "money" { ColumnType::Money } else { ColumnType::Null };
        let origin = Origin { name: String::new(), numbering: Numbering::Counted("row".into()) };
        let mut batch = Batch::new(Arc::new(Schema::from_names(["a"])), Arc::new(origin));
        value::push_value(
            &mut batch,
            classify_type(type_name).0,
            decode_cell(&Column::new("a".into(), column_type), &data, &mut String::new()),
        );
        batch.end_row(0, 0);
        let value = batch.get_row(0).get(0);
        let text = value.text.to_owned();
        if value.kind == ValueKind::Error { Err(text) } else { Ok((value.kind != ValueKind::Null).then_some(text)) }
    }

    #[track_caller]
    fn assert_event_texts(cases: Vec<(&str, Data<'static>, &str)>) {
        for (type_name, data, expected) in cases {
            assert_eq!(format_event_text(type_name, data).unwrap().as_deref(), Some(expected), "{type_name}");
        }
    }

    #[test]
    fn times_preserve_precision_and_offset() {
        let ticks = |ticks: u32| Data::DateTime(Some(DateTime::new(DAYS.1.into(), 10 * 3600 * 300 + ticks)));
        let precise_time = DateTime2::new(Date::new(DAYS.0), Time::new(23 * 3600 * 10_000_000 + 1_234_567, 7));
        assert_event_texts(vec![
            ("datetime", ticks(0), "2026-05-01T10:00:00"),
            ("datetime", ticks(1), "2026-05-01T10:00:00.003"),
            ("datetime", ticks(2), "2026-05-01T10:00:00.007"),
            ("datetime", ticks(299), "2026-05-01T10:00:00.997"),
            ("datetime", Data::DateTime(Some(DateTime::new(-53_690, 0))), "1753-01-01T00:00:00"),
            ("smalldatetime", Data::SmallDateTime(Some(SmallDateTime::new(DAYS.1, 601))), "2026-05-01T10:01:00"),
            ("date", Data::Date(Some(Date::new(0))), "0001-01-01"),
            ("time(3)", Data::Time(Some(Time::new(36_000_250, 3))), "10:00:00.25"),
            ("time(0)", Data::Time(Some(Time::new(36_000, 0))), "10:00:00"),
            ("datetime2(7)", Data::DateTime2(Some(precise_time)), "2026-05-01T23:00:00.1234567"),
            // On the wire the time is UTC.
            (
                "datetimeoffset(7)",
                Data::DateTimeOffset(Some(DateTimeOffset::new(precise_time, 330))),
                "2026-05-02T04:30:00.1234567+05:30",
            ),
            (
                "datetimeoffset(7)",
                Data::DateTimeOffset(Some(DateTimeOffset::new(precise_time, 0))),
                "2026-05-01T23:00:00.1234567+00:00",
            ),
        ]);
    }

    #[test]
    fn numbers_are_exact() {
        let create_decimal = |value, scale| Data::Numeric(Some(Numeric::new_with_scale(value, scale)));
        assert_event_texts(vec![
            ("decimal(38,10)", create_decimal(10_i128.pow(38) - 1, 10), "9999999999999999999999999999.9999999999"),
            ("decimal(38,38)", create_decimal(-5, 38), "-0.00000000000000000000000000000000000005"),
            ("decimal(5,2)", create_decimal(-50, 2), "-0.50"),
            ("numeric(18,0)", create_decimal(42, 0), "42"),
            ("bigint", Data::I64(Some(i64::MIN)), "-9223372036854775808"),
            ("real", Data::F32(Some(0.1)), "0.1"),
            ("money", Data::F64(Some(5_497_558_138_879_999_f64 / 1e4)), "549755813887.9999"),
            ("timestamp", Data::Binary(Some(vec![0, 0, 0, 0, 0, 0, 7, 0xD1].into())), "2001"),
        ]);
        assert!(format_event_text("money", Data::F64(Some(-6e11))).unwrap_err().contains("decimal(19, 4)"));
    }

    #[test]
    fn other_types_decode_to_text_and_null_to_none() {
        assert_event_texts(vec![
            ("bit", Data::Bit(Some(true)), "true"),
            ("varbinary(max)", Data::Binary(Some(vec![0xFF, 0].into())), "/wA="),
            ("nvarchar(9)", Data::String(Some("Işık ".into())), "Işık "),
            ("xml", Data::Xml(Some(std::borrow::Cow::Owned(tiberius::xml::XmlData::new("<a/>")))), "<a/>"),
            (
                "uniqueidentifier",
                Data::Guid(Some(tiberius::Uuid::from_u128(0xAB))),
                "00000000-0000-0000-0000-0000000000AB",
            ),
        ]);
        assert_eq!(format_event_text("datetime2(7)", Data::DateTime2(None)).unwrap(), None);
    }
}
