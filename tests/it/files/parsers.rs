//! Parsing of source URIs and file name placeholders, including seeded fuzzing.

use std::path::Path;
use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rowcast::clients::directory::{Template, Uri};

use crate::support::get_seed_count;

fn parse_uri(text: &str) -> rowcast::diagnostics::Result<Uri> {
    Uri::parse(text, Path::new("/base"))
}

fn render_template(template: &str, file: &str) -> String {
    Template::parse(template).unwrap().render_path_at(file, "2026-03-08T17:04:05.009+03:00".parse().unwrap())
}

#[test]
fn uris_resolve_to_directory_locations() {
    for (text, directory) in [
        ("file:in", "/base/in"),
        ("file://in/", "/base/in"),
        ("file:///srv/my%20in", "/srv/my in"),
        ("file:/srv", "/srv"),
        ("ftp://host", "ftp://anonymous@host:21/"),
        ("ftps://me:pw@Host/a/b/", "ftps://me@host:2222/a/b"),
        ("sftp://me@corp.example@host:2200//abs", "sftp://me@corp.example@host:2200//abs"),
        ("SFTP://[::1]/in?username=you&password=RAW(a?b&c=d)", "sftp://you@[::1]:22/in"),
    ] {
        assert_eq!(parse_uri(text).unwrap().into_location().unwrap().to_string(), directory);
    }
}

#[test]
fn delay_accepts_milliseconds_or_camel_duration() {
    for (text, seconds) in [("delay=20000", 20), ("consumer.delay=20s", 20), ("delay=1h5m30s", 3930)] {
        assert_eq!(
            parse_uri(&format!("file:in?{text}")).unwrap().take_duration("delay"),
            Ok(Some(Duration::from_secs(seconds)))
        );
    }
}

#[test]
fn uri_errors_never_include_password() {
    for text in [
        "ftp://me:zq1/zq2@host/in",
        "ftp://me:zq1?zq2@host/in",
        "ftp://host/in?password=zq1&zq2",
        "ftp://host/in?password=zq1&zq2=zq3",
        "ftp://host/in?password=RAW(zq1",
        "ftp://host/in?password=zq%FF",
        "ftp://host/in?pasword=zq1",
        "ftp://host/in?password=zq1&password=zq2",
    ] {
        let error = parse_uri(text).and_then(Uri::into_location).unwrap_err();
        assert!(!error.to_string().contains("zq"), "{error}");
    }
}

#[test]
fn placeholders_follow_camel_semantics() {
    for (template, expected) in [
        ("r-${date:now:yyyyMMddHHmm}.csv", "r-202603081704.csv"),
        ("${date:now:yy-M-d'T'hh:mm:ss.SSS a Z}", "26-3-8T05:04:05.009 PM +0300"),
        ("$simple{date:now:EEE MMM DDD 'o''clock'}", "Sun Mar 067 o'clock"),
        ("${file:name}|${file:onlyname}|${file:parent}", "v1.0/a.csv.gz|a.csv.gz|v1.0"),
        ("${file:name.noext}|${file:onlyname.noext.single}", "v1.0/a|a.csv"),
        ("${file:ext}|${file:name.ext.single}|$5 {x}", "csv.gz|gz|$5 {x}"),
    ] {
        assert_eq!(render_template(template, "v1.0/a.csv.gz"), expected);
    }
    for template in ["${date:now:yyyy", "${date:now:}", "${date:now:q}", "${date:now:'x}", "${header.id}", "${}"] {
        assert!(Template::parse(template).is_err(), "{template}");
    }
}

fn generate_text(rng: &mut fastrand::Rng, max_fragment_count: usize) -> String {
    const FRAGMENTS: &str = "file: ftp: sftp:// ftps:// // / ? & = @ : [ ] ::1 % %2 %20 %FF %0A RAW( ) RAW{ } ${ $simple{ $ { \
        date:now: file:name .noext .ext yyyy SSSSSSSSSS M E ' . .. é İ 😀 + - 0 22 99999 9e999 1h ms host password \
        delay consumer. timeout fingerprint true \n";
    let fragments: Vec<&str> = FRAGMENTS.split(' ').chain([" "]).collect();
    (0..rng.usize(..=max_fragment_count)).map(|_| fragments[rng.usize(..fragments.len())]).collect()
}

#[test]
fn arbitrary_input_never_panics_uri_or_template_parser() {
    let (mut rng, mut valid_uri_count, mut valid_template_count) = (fastrand::Rng::with_seed(20_260_308), 0, 0);
    for round in 0..get_seed_count(30_000) as usize {
        let prefix = ["", "file:", "sftp://", "ftp://h/d?", "ftps://h?delay=", "${date:now:", "${file:name"][round % 7];
        let text = prefix.to_owned() + &generate_text(&mut rng, 8) + ["", "}"][round % 2];
        if let Ok(mut uri_options) = parse_uri(&text) {
            _ = uri_options.take_duration("delay");
            valid_uri_count +=
                usize::from(uri_options.into_location().is_ok_and(|location| !location.to_string().contains('\n')));
        }
        if Template::parse(&text)
            .is_ok_and(|template| template.has_date_placeholder() || template.has_file_placeholder())
        {
            render_template(&text, &generate_text(&mut rng, 4));
            valid_template_count += 1;
        }
    }
    assert!(
        valid_uri_count > 300 && valid_template_count > 300,
        "only {valid_uri_count} URIs and {valid_template_count} templates were valid"
    );
}

#[test]
fn option_values_round_trip_through_raw_and_percent_encoding() {
    let mut rng = fastrand::Rng::with_seed(4);
    for _ in 0..10_000 {
        let value = generate_text(&mut rng, 6).replace('\n', "").replace(")&", ") &");
        let encoded_value = utf8_percent_encode(&value, NON_ALPHANUMERIC);
        let mut uri_options = parse_uri(&format!("file:in?a=RAW({value})&b={encoded_value}&c=RAW({value})")).unwrap();
        assert_eq!(["a", "b", "c"].map(|name| uri_options.take_option(name).unwrap()), [value.as_str(); 3]);
    }
}
