//! Row encoding in the output file, and validation of the target's settings.

use serde_json::json;

use super::*;

const DESTINATION: &str = "file:out?fileName=r.csv";

#[test]
fn arbitrary_cells_round_trip_through_csv() {
    const FRAGMENTS: [&str; 12] = ["a", "é", "😀", ",", ";", "\t", "\"", "\n", "\r\n", " ", "0", ""];
    let mut rng = fastrand::Rng::with_seed(11);
    let mut generate_cell = || (0..rng.usize(..4)).map(|_| rng.choice(FRAGMENTS).unwrap()).collect::<String>();
    let rows: Vec<_> = (0..2000).map(|id| [id.to_string(), generate_cell(), generate_cell()]).collect();
    let input: String = rows.iter().map(|[id, a, b]| format!("{}\n", json!({"id": id, "a": a, "b": b}))).collect();
    for (separator, line_end) in [(b',', "LF"), (b';', "CRLF"), (b'\t', "CR")] {
        let settings = format!("columnSeparator = {:?}, lineSeparator = {line_end}", (separator as char).to_string());
        let environment = TestEnvironment::new(&(build_config(DESTINATION, &settings) + "trim = false"));
        environment.write_file("in/a.jsonl", &input);
        environment.run_once().assert_exit_code(0);
        let mut reader =
            ::csv::ReaderBuilder::new().delimiter(separator).from_path(environment.resolve_path("out/r.csv")).unwrap();
        assert_eq!(reader.deserialize().collect::<Result<Vec<[String; 3]>, _>>().unwrap(), rows);
    }
}

#[test]
fn formulas_are_escaped_and_numbers_are_unchanged() {
    let formula_cells = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "＝1", "+90 555 123"];
    let literal_cells = ["-5", "+1.5", "-1e-7", "-", "a=b", "'x"];
    let input = format!("=head\n{}\n{}\n", formula_cells.join("\n"), literal_cells.join("\n"));
    let reader_settings = "trim = false\ncolumnSeparator = \",\"";
    let environment = TestEnvironment::new(&(build_config(DESTINATION, "") + reader_settings));
    deliver_input(&environment, &input);
    assert_eq!(
        environment.read_file("out/r.csv"),
        format!("'=head\n'{}\n{}\n", formula_cells.join("\n'"), literal_cells.join("\n"))
    );

    let environment = TestEnvironment::new(&(build_config(DESTINATION, "escapeFormulas = false") + reader_settings));
    deliver_input(&environment, &input);
    assert_eq!(environment.read_file("out/r.csv"), input);
}

#[test]
fn columns_are_selected_and_renamed_and_header_is_optional() {
    for (settings, expected) in [
        ("columns = [user, ID]", "user,ID\nu0,0\nu1,1\n"),
        ("columns { \"Who; me\" = user, No = id }, columnSeparator = \";\"", "\"Who; me\";No\nu0;0\nu1;1\n"),
        ("hasHeader = false, format = tsv, lineSeparator = \"\\r\\n\"", "0\tu0\r\n1\tu1\r\n"),
        ("format = jsonl, columns { who = user }", "{\"who\":\"u0\"}\n{\"who\":\"u1\"}\n"),
    ] {
        let environment = create_environment(DESTINATION, settings);
        deliver_input(&environment, build_user_csv(0..2, 2));
        assert_eq!(environment.read_file("out/r.csv"), expected);
    }
}

#[test]
fn row_with_single_empty_cell_is_quoted() {
    let environment = create_environment(DESTINATION, "columns = [user]");
    deliver_input(&environment, "id,user\n1,\n");
    assert_eq!(environment.read_file("out/r.csv"), "user\n\"\"\n");
}

#[test]
fn json_lines_preserve_types_and_precision_in_date_named_file() {
    let environment = create_environment("file:out?fileName=${date:now:yyyy}/r-${date:now:MMdd}.jsonl", "");
    let line = "{\"id\":12345678901234567890.10,\"ok\":true,\"none\":null,\"text\":\"=a\\nb\"}\n";
    let get_path = || chrono::Local::now().format("out/%Y/r-%m%d.jsonl").to_string();
    environment.write_file("in/a.jsonl", line);
    let initial_path = get_path();
    environment.run_once().assert_exit_code(0);
    assert!(
        [initial_path, get_path()].iter().any(|name| environment.read_file(name) == line),
        "{:?}",
        list_file_names(environment.resolve_path("out"))
    );
}

#[test]
fn unencodable_row_is_dead_lettered_and_replay_appends_to_file() {
    let build_destination = |charset| format!("{DESTINATION}&fileExist=Override&charset={charset}");
    let environment = create_environment(&build_destination("ISO-8859-1"), "");
    environment.write_file("in/a.csv", "id,user\n0,é\n1,ş\n");
    environment.run_once().assert_exit_code(3);
    assert_eq!(fs::read(environment.resolve_path("out/r.csv")).unwrap(), b"id,user\n0,\xe9\n");
    environment.write_config(&build_config(&build_destination("ISO-8859-9"), ""));
    environment.run_command(&["dead-letters", "replay", "rows"]).assert_exit_code(0);
    assert_eq!(fs::read(environment.resolve_path("out/r.csv")).unwrap(), b"id,user\n0,\xe9\n1,\xfe\n");
}

#[test]
fn check_and_preview_write_nothing() {
    let environment = create_environment(DESTINATION, "");
    environment.write_file("in/a.csv", build_user_csv(0..2, 2));
    environment
        .run_command(&["check"])
        .assert_exit_code(0)
        .assert_output_contains("out/r.csv")
        .assert_output_contains("rows would now be appended to r.csv");
    assert_eq!(environment.run_command(&["preview"]).assert_exit_code(0).stdout, "0,u0\n1,u1\n");
    assert_eq!(list_file_names(environment.get_root()), ["conf", "in"]);
    environment.write_config(&build_config(&format!("{DESTINATION}&autoCreate=false"), ""));
    environment.run_command(&["check"]).assert_exit_code(1).assert_output_contains("out does not exist");
}

#[test]
fn invalid_settings_are_reported() {
    for (destination, extra_settings, expected_message) in [
        ("file:out", "", "names no file"),
        ("file:out?fileName=r.xlsx", "", "names no format"),
        ("file:out?fileName=../r.csv", "", "is not a file inside the directory"),
        ("file:out?fileName=${date:now:'..'}/r.csv", "", "is not a file inside the directory"),
        ("file:out?fileName=r.csv&fileExist=Move&moveExisting=../old", "", "is not a file inside the directory"),
        ("file:out?fileName=${file:name}", "", "can contain a date"),
        ("file:out?fileName=r.csv&fileExist=Ignore", "", "would drop rows"),
        ("file:out?fileName=r.csv&fileExists=Append", "", "did you mean `fileExist`?"),
        ("file:out?fileName=r.csv&tempFileName=draft", "", "must contain the name"),
        ("file:out?fileName=r.csv&charset=UTF-16", "", "cannot be written"),
        ("file:out?fileName=r.jsonl", "hasHeader = true", "is for CSV"),
        (DESTINATION, "columns = []", "is empty"),
        (DESTINATION, "lineSeparator = \"|\"", "is not valid"),
    ] {
        create_environment(destination, extra_settings)
            .run_command(&["check", "--offline"])
            .assert_exit_code(2)
            .assert_output_contains(expected_message)
            .assert_output_contains("1 error");
    }
}
