//! Tests of type coercion, result formatting and error messages in CEL expressions.

use std::sync::Arc;

use super::coercion::Coercion;
use super::evaluator::Expression;
use super::program::INTERNAL_ERROR;
use crate::contracts::{ColumnAccess, ColumnView};
use crate::row::{Batch, Numbering, Origin, Schema, ValueKind};

const ROW: [(&str, ValueKind, &str); 15] = [
    ("zero", ValueKind::Text, "0"),
    ("qty", ValueKind::Text, "9"),
    ("limit", ValueKind::Text, "10"),
    ("price", ValueKind::Text, "9.99"),
    ("code", ValueKind::Text, "009"),
    ("Unit name", ValueKind::Text, "box"),
    ("empty", ValueKind::Text, ""),
    ("day", ValueKind::Text, "2026-05-01"),
    ("long", ValueKind::Text, "12345678901234567"),
    ("type", ValueKind::Text, "TRUE"),
    ("amount", ValueKind::Number, "1.50"),
    ("nine", ValueKind::Number, "9"),
    ("nothing", ValueKind::Null, ""),
    ("doc", ValueKind::Json, r#"{"tags":["a","b"],"n":2,"id":123456789012345678901,"big":12345678901234567}"#),
    ("broken", ValueKind::Error, "#N/A"),
];

fn evaluate_source(source: &str) -> Result<(ValueKind, String), String> {
    evaluate_with_row(&Expression::compile_source(source, Coercion::Verbatim).map_err(|error| error.message)?, &ROW)
}

fn evaluate_with_row(expression: &Expression, row: &[(&str, ValueKind, &str)]) -> Result<(ValueKind, String), String> {
    let origin = Arc::new(Origin { name: "a_V2.csv".into(), numbering: Numbering::Counted("line".into()) });
    let mut batch = Batch::new(Arc::new(Schema::from_names(row.iter().map(|cell| cell.0))), origin.clone());
    row.iter().for_each(|(_, kind, text)| batch.push(*kind, text));
    batch.end_row(0, 1);
    let mut columns = Vec::new();
    for access in expression.iter_column_accesses() {
        let ColumnAccess::Read { name, is_optional } = access else { unreachable!() };
        let column = batch.schema.find_column(&name).ok();
        assert!(is_optional || column.is_some(), "{} requires {name}", expression.source);
        columns.push(column.map(|column| ColumnView { batch: &batch, column }));
    }
    let mut output = Batch::new(Arc::new(Schema::from_names(["out"])), origin.clone());
    expression.with_evaluator(&origin.name, Some(&batch), &mut columns.into_iter(), |evaluator| {
        evaluator.write_result(0, &mut output)
    })?;
    output.end_row(0, 1);
    Ok((output.get_row(0).get(0).kind, output.get_row(0).get(0).text.to_owned()))
}

#[test]
fn cell_coercion_is_inferred_from_other_operand() {
    let sources = [
        "qty == 9 && 9.0 == qty && qty != 8 && qty in [8, 9] && qty % 2 == 1",
        "qty == '9' && nine == '9' && nine.startsWith('9') && code != '9'",
        "qty < limit && code != qty && code == nine && qty + limit == 19",
        "type && type == true && !(type == false)",
        "empty != 0 && empty == '' && nothing == null && empty != null",
        "day < date('02.05.2026', '%d.%m.%Y') && day.getFullYear() == 2026 && day < now()",
        "row['unit NAME'] == 'box' && has(row.qty) && !has(row.nothing) && !('absent' in row)",
        "doc.tags.exists(tag, tag == 'b') && doc.n + 1 == 3 && size(doc) == 4",
        "code.matches('^0+9$') && !matches(qty, '^0') && code.matches(qty)",
        "qty == 9 || broken == ''",
        "type(qty) == string",
        "qty * 1.1 == 9.9 && qty * 1.1 <= 9.9 && 0.1 + 0.2 == 0.3 && price * 7 / 7 == price",
        "zero + limit == limit && amount + zero == amount",
        "(qty + limit == price) == false && qty + zero == nine && row['unit name'] > day",
    ];
    for source in sources {
        assert_eq!(evaluate_source(source), Ok((ValueKind::Boolean, "true".into())), "{source}");
    }
}

#[test]
fn results_have_expected_kind_and_format() {
    let cases = [
        ("price * 3", ValueKind::Number, "29.97"),
        ("int(qty) * price", ValueKind::Number, "89.91"),
        ("qty / 2", ValueKind::Number, "4.5"),
        ("0.1 + 0.2", ValueKind::Number, "0.3"),
        ("amount + nine", ValueKind::Number, "10.5"),
        ("string(qty) + limit", ValueKind::Text, "910"),
        ("number(qty) + limit", ValueKind::Number, "19"),
        ("row['unit name'] + qty", ValueKind::Text, "box9"),
        ("doc.tags + doc.tags", ValueKind::Json, r#"["a","b","a","b"]"#),
        ("limit - price", ValueKind::Number, "0.01"),
        ("100.1 + -limit * 10", ValueKind::Number, "0.1"),
        ("1.0 / 3 * 3", ValueKind::Number, "1"),
        ("'#' + nine", ValueKind::Text, "#9"),
        ("int(long) + 1", ValueKind::Number, "12345678901234568"),
        ("math.round(price)", ValueKind::Number, "10"),
        ("number('1,5'.replace(',', '.'))", ValueKind::Number, "1.5"),
        ("number(qty * 2) + number(1) + number(doc.n)", ValueKind::Number, "21"),
        ("'€' + string(price * 3 + 0.1)", ValueKind::Text, "€30.07"),
        ("string(0.1 + 0.2)", ValueKind::Text, "0.3"),
        ("doc.id", ValueKind::Text, "123456789012345678901"),
        ("doc.big", ValueKind::Number, "12345678901234567"),
        ("string(base64.decode('YSxi'))", ValueKind::Text, "a,b"),
        ("amount", ValueKind::Number, "1.50"),
        ("string(amount)", ValueKind::Text, "1.50"),
        ("nothing", ValueKind::Null, ""),
        ("(empty == '' ? 0 : empty) * 1.5", ValueKind::Number, "0"),
        ("day + duration('36h')", ValueKind::DateTime, "2026-05-02T12:00:00Z"),
        ("date('2026-05-01 10:00:00+03:00')", ValueKind::DateTime, "2026-05-01T10:00:00+03:00"),
        ("formatDate(day, '%d/%m')", ValueKind::Text, "01/05"),
        ("{'b': [nine, null], 'a': qty}", ValueKind::Json, r#"{"a":"9","b":[9,null]}"#),
        ("fileName().contains('_V2') ? code : absent", ValueKind::Text, "009"),
        ("has(row.absent) ? absent : amount", ValueKind::Number, "1.50"),
    ];
    for (source, kind, text) in cases {
        assert_eq!(evaluate_source(source), Ok((kind, text.into())), "{source}");
    }
}

#[test]
fn error_messages_contain_cause() {
    let cases = [
        ("day > 5", "day = \"2026-05-01\" is not a number"),
        ("qty + limit", "write number(a) + b to add"),
        ("qty + empty + limit", "added or joined"),
        ("number(qty + limit)", "added or joined"),
        ("string(amount + nine)", "added or joined"),
        ("empty < limit", "empty has no value, so test for that first: empty == ''"),
        ("nothing - 1", "nothing == null"),
        ("day < limit", "day = \"2026-05-01\" is not a number"),
        ("long + 1", "too many digits"),
        ("int(price)", "with price = \"9.99\""),
        ("qty / 0", "division by zero"),
        ("broken", "broken = \"#N/A\" cannot be read"),
        ("date('01-05-26')", "not a date"),
        ("formatDate(day, '%Q')", "not a strftime format"),
        ("fileName() == '' ? qty : absent", "the column \"absent\" is missing"),
        ("qty ==", "not a CEL expression"),
        ("number(doc.big)", "too many digits"),
        (&"(".repeat(500), "more than 96 operations"),
        (&["qty"; 500].join("+"), "more than 96 operations"),
        ("date('8210266876799', '%s') + duration('2562047h')", "not a date"),
        ("upper(qty)", "no function upper()"),
        ("size(qty) == '1'", "different types"),
        ("qty.matches('(')", "not a regular expression"),
        ("row[code]", "must be a string literal"),
    ];
    for (source, cause) in cases {
        let result = evaluate_source(source);
        assert!(result.as_ref().is_err_and(|reason| reason.contains(cause)), "{source}: {result:?}");
    }
}

#[test]
fn random_cells_produce_error_or_value_valid_for_its_kind() {
    let sources = "a + b; a - b; a * b; a / b; a % b; -a; a < b; a == b; a && b; a in b; a[b]; a[int(b)]; a.k; [a, b]; \
        {a: b}; int(a) + int(b); int(a) - int(b); int(a) * int(b); int(a) / int(b); -int(a); uint(a) - uint(b); \
        int(a * b); uint(a * b); string(a * b); math.abs(int(a)); math.round(a); math.sqrt(a); math.greatest(a, b); \
        math.bitShiftLeft(int(a), int(b)); math.bitShiftRight(int(a), int(b)); a.substring(int(b)); \
        a.substring(1, int(b)); a.charAt(int(b)); a.indexOf(b); a.indexOf('é', int(b)); a.lastIndexOf(b); \
        a.lastIndexOf('é', int(b)); a.replace(b, a); a.split(b); a.split('', int(b)); a.join(b); a.matches(b); \
        a.format([b]); a.format([number(b)]); base64.decode(a); string(base64.decode(a)); date(a, b); \
        formatDate(a, b); formatDate(date(a, '%s'), '%c %+'); a.getHours(b); a.getDayOfYear(); date(a) - date(b); \
        a + duration(b); a - duration(b); duration(a) + duration(b); duration(a) - duration(b); \
        string(duration(a)); duration(a).getMilliseconds(); timestamp(int(a)); int(date(a)); string(date(a)); \
        date(a, '%s') + duration(b); date(a, '%s').getDate('+14:00'); a.map(x, x + b); size(a)";
    let nested_json = "[".repeat(5000) + &"]".repeat(5000);
    let cells = "|0|-1|1|2|64|-0.0|.5|1e308|-1e308|1e-320|NaN|inf|9223372036854775807|-9223372036854775808|\
        18446744073709551615|8210266876799|-8334601228800|true|é|İé€x|(|%|%s|%d|%.2f|%.999999f|%.9|%e|%x|%Y|%+|%Q|%#z|\
        2026-05-01|0000-01-01|9999-12-31T23:59:60-23:59|0001-01-01T00:00:00+23:59|+25:00|-é:0|UTC|1h|-2562047h|2562047h|\
        1e400s|/w==|[]|[1,\"a\"]|{\"k\":1e999}|{\"k\":[null]}|null";
    let cells: Vec<&str> = cells.split('|').chain([nested_json.as_str()]).collect();
    let kinds = [
        ValueKind::Text,
        ValueKind::Text,
        ValueKind::Text,
        ValueKind::Text,
        ValueKind::Text,
        ValueKind::DateTime,
        ValueKind::Null,
    ];
    let mut rng = fastrand::Rng::with_seed(4);
    for source in sources.split(';') {
        let expression = Expression::compile_source(source, Coercion::Verbatim).unwrap();
        for _ in 0..1000 {
            let row = ["a", "b"].map(|name| (name, rng.choice(kinds).unwrap(), *rng.choice(&cells).unwrap()));
            let is_valid = match evaluate_with_row(&expression, &row) {
                Ok((ValueKind::Text | ValueKind::DateTime | ValueKind::Null, _)) => true,
                Ok((_, text)) => serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok(),
                Err(reason) => !reason.contains(INTERNAL_ERROR),
            };
            assert!(is_valid, "{source} with {row:?}");
        }
    }
}

#[test]
fn number_parses_decimal_separator_and_removes_grouping() {
    let cases = [
        ("number('1.234,56', ',')", "1234.56"),
        ("number('-1 234 567,5', ',')", "-1234567.5"),
        ("number('1.234', ',')", "1234"),
        ("number('12,34,567.25', '.')", "1234567.25"),
        ("number(\"1'234.5\", '.')", "1234.5"),
        ("number(amount, ',')", "1.5"),
    ];
    for (source, expected) in cases {
        assert_eq!(evaluate_source(source), Ok((ValueKind::Number, expected.to_owned())), "{source}");
    }
    for source in ["number(price, ',')", "number('0.125', ',')", "number('1,234.5', ',')", "number('1,2,3', ',')"] {
        assert!(evaluate_source(source).unwrap_err().contains("is not a number"), "{source}");
    }
}

#[test]
fn date_parses_local_time_in_time_zone() {
    let parse_berlin_time = |text: &str| evaluate_source(&format!("date('{text}', '%d.%m.%Y %H:%M', 'Europe/Berlin')"));
    assert_eq!(parse_berlin_time("01.07.2026 12:00").unwrap().1, "2026-07-01T12:00:00+02:00");
    assert_eq!(parse_berlin_time("01.01.2026 12:00").unwrap().1, "2026-01-01T12:00:00+01:00");
    assert_eq!(parse_berlin_time("25.10.2026 02:30").unwrap().1, "2026-10-25T02:30:00+02:00");
    assert!(parse_berlin_time("29.03.2026 02:30").unwrap_err().contains("does not exist in Europe/Berlin"));
    assert!(evaluate_source("date(day, '%F', 'Berlin')").unwrap_err().contains("is not a time zone"));
}

#[test]
fn sha256_hashes_cell_text() {
    let expected = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    assert_eq!(evaluate_source("sha256('abc')"), Ok((ValueKind::Text, expected.to_owned())));
    assert_eq!(evaluate_source("sha256(amount)"), evaluate_source("sha256('1.50')"));
}
