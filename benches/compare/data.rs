//! Generates the benchmark inputs. Each is cached under a name that includes its format and row count.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

pub const COLUMNS: [&str; 8] = ["id", "name", "age", "email", "city", "amount", "status", "created_at"];
const CITIES: [&str; 6] = ["Istanbul", "Rotterdam", "Buenos Aires", "Nairobi", "Kyoto", "Trondheim"];
const TABLE_DEFINITION: &str = "(id bigint PRIMARY KEY, name varchar(40), age integer, email varchar(80), city varchar(40), \
                     amount numeric(10, 2), status varchar(12), created_at timestamp)";

pub fn get_work_directory() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("target/bench")
}

pub fn get_server_setting(name: &str) -> String {
    std::env::var(format!("ROWCAST_TEST_{name}")).expect("run the benchmark through scripts/bench.sh")
}

/// Returns a deterministic row of about 100 bytes for `id`.
pub fn generate_row(id: usize) -> Vec<String> {
    let mut random = fastrand::Rng::with_seed(id as u64);
    let created_at = chrono::DateTime::from_timestamp(1_700_000_000 + id as i64 / 3, 0).unwrap();
    vec![
        id.to_string(),
        format!("Customer {}", random.u32(..1_000_000)),
        random.u8(18..90).to_string(),
        format!("user{id}@example.com"),
        random.choice(CITIES).unwrap().to_owned(),
        format!("{}.{:02}", random.u32(..5000), random.u8(..100)),
        random.choice(["active", "pending", "closed"]).unwrap().to_owned(),
        created_at.format("%Y-%m-%d %H:%M:%S").to_string(),
    ]
}

pub fn get_or_create_input(name: &str, create_input: impl FnOnce(&Path)) -> PathBuf {
    let directory = get_work_directory().join("data");
    let (path, temp_path) = (directory.join(name), directory.join("draft"));
    if !path.exists() {
        fs::create_dir_all(directory).unwrap();
        create_input(&temp_path);
        fs::rename(temp_path, &path).unwrap();
        rustix::fs::sync();
    }
    path
}

pub fn create_custom_csv(
    name: &str,
    header: &[impl AsRef<[u8]>],
    row_count: usize,
    build_row: impl Fn(usize) -> Vec<String>,
) -> PathBuf {
    get_or_create_input(&format!("{name}-{row_count}.csv"), |path| {
        let mut writer = csv::Writer::from_path(path).unwrap();
        writer.write_record(header).unwrap();
        (1..=row_count).for_each(|id| writer.write_record(build_row(id)).unwrap());
        writer.flush().unwrap();
    })
}

pub fn create_csv(row_count: usize) -> PathBuf {
    create_custom_csv("plain", &COLUMNS, row_count, generate_row)
}

pub fn create_json_lines(row_count: usize) -> PathBuf {
    get_or_create_input(&format!("plain-{row_count}.jsonl"), |path| {
        let mut file = BufWriter::new(File::create(path).unwrap());
        for id in 1..=row_count {
            let fields = COLUMNS.iter().zip(generate_row(id)).map(|(name, text)| {
                ((*name).to_owned(), text.parse().map_or(serde_json::Value::String(text), serde_json::Value::Number))
            });
            writeln!(file, "{}", serde_json::Value::Object(fields.collect())).unwrap();
        }
        file.flush().unwrap();
    })
}

pub fn create_wrapped_json(row_count: usize) -> PathBuf {
    let json_lines_path = create_json_lines(row_count);
    get_or_create_input(&format!("wrapped-{row_count}.json"), |path| {
        let objects = fs::read_to_string(json_lines_path).unwrap().trim_end().replace('\n', ",\n");
        fs::write(path, format!("{{\"page\": 1, \"data\": [\n{objects}\n]}}\n")).unwrap();
    })
}

pub fn create_xml(row_count: usize) -> PathBuf {
    get_or_create_input(&format!("plain-{row_count}.xml"), |path| {
        let mut file = BufWriter::new(File::create(path).unwrap());
        writeln!(file, "<rows>").unwrap();
        for id in 1..=row_count {
            let fields = COLUMNS.iter().zip(generate_row(id)).map(|(name, text)| format!("<{name}>{text}</{name}>"));
            writeln!(file, "<row>{}</row>", fields.collect::<String>()).unwrap();
        }
        writeln!(file, "</rows>").unwrap();
        file.flush().unwrap();
    })
}

pub fn create_zip(row_count: usize) -> PathBuf {
    let member = create_csv(row_count);
    get_or_create_input(&format!("plain-{row_count}.zip"), |path| {
        let mut archive = zip::ZipWriter::new(File::create(path).unwrap());
        archive.start_file("rows.csv", zip::write::SimpleFileOptions::default()).unwrap();
        std::io::copy(&mut File::open(member).unwrap(), &mut archive).unwrap();
        archive.finish().unwrap();
    })
}

pub fn create_workbook(row_count: usize) -> PathBuf {
    get_or_create_input(&format!("plain-{row_count}.xlsx"), |path| {
        let mut workbook = rust_xlsxwriter::Workbook::new();
        let sheet = workbook.add_worksheet();
        sheet.write_row(0, 0, COLUMNS).unwrap();
        for id in 1..=row_count {
            for (column, text) in (0..).zip(generate_row(id)) {
                match text.parse::<f64>() {
                    Ok(number) => sheet.write(id as u32, column, number).unwrap(),
                    Err(_) => sheet.write(id as u32, column, text).unwrap(),
                };
            }
        }
        workbook.save(path).unwrap();
    })
}

pub fn run_command(command: &mut Command) -> String {
    let output = command.stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "{command:?} failed");
    String::from_utf8(output.stdout).unwrap()
}

pub fn run_psql(url: &str, sql: &str) -> String {
    run_command(Command::new("psql").args(["-XqAt", "-v", "ON_ERROR_STOP=1", url, "-c", sql]))
}

/// Returns the URL of the database `name`. If it does not exist, creates it and calls `populate_database`.
pub fn create_postgres_database(name: &str, populate_database: impl FnOnce(&str)) -> String {
    let admin_url = get_server_setting("POSTGRES");
    let mut url = url::Url::parse(&admin_url).unwrap();
    url.set_path(name);
    if run_psql(&admin_url, &format!("SELECT 1 FROM pg_database WHERE datname = '{name}'")).is_empty() {
        run_psql(&admin_url, &format!("CREATE DATABASE {name}"));
        populate_database(url.as_str());
    }
    url.into()
}

/// Returns the URL of a PostgreSQL database whose table `bench` has `row_count` rows.
pub fn create_postgres_table(row_count: usize) -> String {
    create_postgres_database(&format!("bench_{row_count}"), |url| {
        let load_statement = format!("\\copy bench FROM '{}' CSV HEADER", create_csv(row_count).display());
        for sql in [
            &format!("CREATE TABLE bench {TABLE_DEFINITION}"),
            &load_statement,
            "VACUUM (FREEZE, ANALYZE) bench",
            "CHECKPOINT",
        ] {
            run_psql(url, sql);
        }
    })
}

pub fn build_mariadb_command(sql: &str) -> Command {
    let url = url::Url::parse(&get_server_setting("MARIADB")).unwrap();
    let mut command = Command::new("mariadb");
    command.args(["--no-defaults", "--batch", "--quick", "--local-infile", "--host=127.0.0.1"]);
    command.args([format!("--port={}", url.port().unwrap()), format!("--user={}", url.username())]);
    command.arg(format!("--password={}", url.password().unwrap_or_default())).args(["-e", sql]);
    command
}

/// Returns the URL of the MariaDB database `bench`, whose table `bench` has `row_count` rows.
pub fn create_mariadb_table(row_count: usize) -> String {
    run_command(&mut build_mariadb_command(&format!(
        "CREATE OR REPLACE DATABASE bench; USE bench; CREATE TABLE bench {TABLE_DEFINITION}; \
         LOAD DATA LOCAL INFILE '{}' INTO TABLE bench FIELDS TERMINATED BY ',' IGNORE 1 LINES",
        create_csv(row_count).display()
    )));
    let mut url = url::Url::parse(&get_server_setting("MARIADB")).unwrap();
    url.set_path("bench");
    url.into()
}

pub fn create_sqlite_table(row_count: usize) -> PathBuf {
    let load_statement = format!(".import --csv --skip 1 '{}' bench", create_csv(row_count).display());
    let create_statement = format!("CREATE TABLE bench {}", TABLE_DEFINITION.replace("bigint", "integer"));
    get_or_create_input(&format!("plain-{row_count}.db"), |path| {
        _ = run_command(Command::new("sqlite3").arg(path).args([create_statement, load_statement]))
    })
}
