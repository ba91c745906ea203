//! XML files.

use serde_json::json;

use super::write::encode_utf16;
use super::{assert_file_rejected, assert_parsed_rows, extract_event_data, preview_all_columns, run_preview};

#[test]
fn attributes_and_nested_elements_are_columns() {
    let text = r#"<?xml version="1.0"?><!-- export --><x:rows xmlns:x="urn:x" xmlns:xsi="urn:xsi">
        <x:row user="007" xsi:type="t"><name> A &amp; B&#33; </name><home><city>Oslo</city></home>
          <price currency="EUR">1.50</price><tag>a</tag><tag>b</tag><note/><gone xsi:nil="true"/>
          <html>x <b>y</b> z</html></x:row>
        <x:row/><x:row user="b"/></x:rows>"#;
    let first_row = json!({
        "user": "007", "name": "A & B!", "home.city": "Oslo", "price.currency": "EUR", "price": "1.50",
        "tag": "a", "tag[1]": "b", "note": "", "html.b": "y", "html": "x y z",
    });
    assert_parsed_rows("", "a.xml", text, &json!([first_row, {"user": "b"}]));
}

#[test]
fn mapped_path_selects_one_element_and_unindexed_repeat_is_dead_lettered() {
    let text = r#"<rows><row user="a"><item sku="1"/><item sku="2"/></row><row user="b"><item sku="3"/></row></rows>"#;
    let settings = r#"event-mapper.params.values { a = "item[0].sku", b = "/item/1/@sku", c = "item[2].sku" }"#;
    assert_parsed_rows(settings, "a.xml", text, &json!([{"a": "1", "b": "2"}, {"a": "3"}]));
    let output = run_preview(r#"event-mapper.params.values { a = "item.sku" }"#, "a.xml", text).assert_exit_code(3);
    assert_eq!(
        extract_event_data(&output.assert_output_contains("record 1").assert_output_contains("several such elements")),
        json!([{"a": "3"}])
    );
}

#[test]
fn records_are_located_by_mapped_columns_or_record_path() {
    let items = "<item><user>a</user></item><item><user>b</user></item>";
    let text = format!("<data><header><user>admin</user></header><items>{items}</items></data>");
    for settings in ["", "recordPath = \"/data/items/item\"", "recordPath = \"/data/items\""] {
        assert_parsed_rows(settings, "a.xml", &text, &json!([{"user": "a"}, {"user": "b"}]));
    }
    assert_parsed_rows("", "a.xml", "<item><user>a</user></item>", &json!([{"user": "a"}]));
    assert_file_rejected(
        "recordPath = \"/data/itmes\"",
        "a.xml",
        &text,
        &["no element at `recordPath`", "/data/items/item"],
    );
    let two_lists = format!("<data><new>{items}</new><old>{items}</old></data>");
    assert_file_rejected("", "a.xml", two_lists, &["\"/data/new/item\", \"/data/old/item\"", "recordPath"]);
    assert_file_rejected(
        "",
        "a.xml",
        "<rows><row><id>1</id></row></rows>",
        &["no column \"user\"", "columns found are id"],
    );
}

#[test]
fn export_without_records_has_no_rows() {
    for settings in ["", "recordPath = \"/data/items/item\""] {
        for text in ["", "<data/>", "<?xml version=\"1.0\"?>\n<data count=\"0\">\n<items>\n</items>\n</data>\n"] {
            assert_parsed_rows(settings, "a.xml", text, &json!([]));
        }
    }
}

#[test]
fn records_are_inferred_from_structure_without_mapping_unless_ambiguous() {
    let read_rows = |text: &str| preview_all_columns("a.xml", text).assert_exit_code(0).parse_json_lines();
    let rows = [json!({"id": "1"}), json!({"id": "2"})];
    assert_eq!(read_rows("<a><b><c><id>1</id></c><c><id>2</id></c></b></a>"), rows);
    assert_eq!(read_rows("<a><meta><n>2</n></meta><c id='1'/><c id='2'/></a>"), rows);
    assert_eq!(read_rows("<a><c><id>1</id></c></a>"), rows[..1]);
    let order = "<orders><order><id>1</id><line sku='a'/><line sku='b'/></order></orders>";
    preview_all_columns("a.xml", order)
        .assert_exit_code(1)
        .assert_output_contains("\"/orders/order/line\", \"/orders/order\"");
}

#[test]
fn encoding_is_detected_from_byte_order_mark_or_declaration() {
    let expected = json!([{"user": "é"}]);
    assert_parsed_rows("", "a.xml", b"<?xml version='1.0' encoding='ISO-8859-1'?><r user='\xe9'/>", &expected);
    let text = "<?xml version='1.0' encoding='UTF-16'?><r user='é'/>";
    assert_parsed_rows("", "a.xml", text, &expected);
    assert_parsed_rows("", "a.xml", encode_utf16(&format!("\u{feff}{text}"), u16::to_le_bytes), &expected);
    assert_file_rejected("", "a.xml", b"<r>\n<user>\xe9</user></r>", &["line 2 is not valid UTF-8", "`encoding`"]);
}

#[test]
fn dtd_entities_are_not_expanded() {
    let text = r#"<!DOCTYPE rows [<!ENTITY own "text"><!ENTITY file SYSTEM "conf/application.conf">]>
        <rows><row><user>&own;</user></row><row><user>&file;</user></row><row><user>c</user></row></rows>"#;
    let output = run_preview("", "a.xml", text)
        .assert_exit_code(3)
        .assert_output_contains("&own; is not one of")
        .assert_output_contains("&file; is not one of");
    assert_eq!(extract_event_data(&output), json!([{"user": "c"}]));
}

#[test]
fn malformed_or_oversized_xml_is_rejected_with_line_number() {
    assert_file_rejected("", "a.xml", "<rows>\n<row><user>a</user></row>\n<row></rows>", &["line 3 is not valid XML"]);
    assert_file_rejected("", "a.xml", "<rows><row><user>a</user></row>", &["may be truncated"]);
    assert_file_rejected("", "a.xml", "user\na\n", &["text outside the root element"]);
    assert_file_rejected("", "a.xml", "<a>".repeat(200), &["limit of 128 levels"]);
    assert_file_rejected("", "a.xml", format!("<r><user>{}</user></r>", "x".repeat(17 << 20)), &["limit of 16 MiB"]);
}
