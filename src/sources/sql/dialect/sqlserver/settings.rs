//! Parses connection settings from a JDBC string, an ADO.NET string or a `sqlserver://` URL.
//!
//! tiberius's parsers do not expose the parsed values, and ignore unknown security settings.
//! No error includes the connection string, since it may contain a password.

use std::path::{Path, PathBuf};

use tiberius::{AuthMethod, Config, EncryptionLevel};
use url::Url;

use super::connection_string::{parse_properties, parse_url_parameters, reject_unsupported_parameters};
use crate::clients::database::{
    Login, Parameters, create_invalid_parameter_error, is_local_host, percent_decode, require_readable_file,
};
use crate::diagnostics::{Error, Result, Secret};

const DEFAULT_PORT: u16 = 1433;
const SERVER_KEYS: [&str; 5] = ["server", "datasource", "address", "addr", "networkaddress"];

/// The validated server, credentials and TLS options of a connection.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub host: String,
    /// If `None`, the port of `instance` is requested from SQL Server Browser.
    pub port: Option<u16>,
    pub instance: Option<String>,
    pub database: String,
    pub user: String,
    password: Secret,
    encryption: EncryptionLevel,
    should_verify_certificate: bool,
    ca_path: Option<PathBuf>,
    name_in_certificate: Option<String>,
    application_name: String,
    has_read_only_intent: bool,
    is_multi_subnet: bool,
}

/// True for `Server=db;Database=shop`, which has no scheme.
pub fn is_ado_string(text: &str) -> bool {
    text.split_once('=')
        .is_some_and(|(key, _)| key.chars().all(|character| character.is_ascii_alphabetic() || character == ' '))
}

/// Splits `server` into its host, the instance after a backslash, and the port after `separator`.
fn split_server(server: &str, separator: char) -> Result<(String, Option<String>, Option<u16>)> {
    let (name, port) = match server.rsplit_once(separator).filter(|(_, port)| !port.contains(']')) {
        Some((name, port)) => (name, Some(parse_port(port)?)),
        None => (server, None),
    };
    let (host, instance) =
        name.split_once('\\').map_or((name, None), |(host, instance)| (host, Some(instance.trim().into())));
    Ok((host.trim().trim_matches(['[', ']']).to_owned(), instance, port))
}

fn parse_port(text: &str) -> Result<u16> {
    text.trim().parse().map_err(|_| Error::new("has a port that is not a number", "use one such as 1433"))
}

impl Settings {
    /// Fails on an invalid or unsupported parameter. Relative paths are resolved against `base_directory`.
    pub fn parse(login: &Login, base_directory: &Path) -> Result<Self> {
        let connection_string = login.url.expose_secret().trim();
        if is_ado_string(connection_string) {
            let mut parameters = parse_properties(connection_string, &[('{', '}'), ('"', '"'), ('\'', '\'')])?;
            let server =
                parameters.take_text(&SERVER_KEYS).ok_or_else(|| Error::new("has no server", "add Server=HOST"))?;
            let server = server.strip_prefix("tcp:").or(server.strip_prefix("TCP:")).unwrap_or(&server);
            if ["np:", "lpc:", "(localdb)"].iter().any(|start| server.to_lowercase().starts_with(start)) {
                return Err(Error::new(
                    "specifies a named pipe or LocalDB",
                    "enable TCP on the server, and write Server=HOST,PORT",
                ));
            }
            return Self::from_parameters(split_server(server, ',')?, parameters, login, base_directory);
        }
        let remainder = connection_string.split_once("://").map_or("", |(_, remainder)| remainder);
        let (location, properties) = remainder.split_once(';').unwrap_or((remainder, ""));
        if location.contains(['@', '?']) {
            return Self::from_url(remainder, login, base_directory);
        }
        let (server, database) = location.split_once('/').unwrap_or((location, ""));
        let mut parameters = parse_properties(properties, &[('{', '}')])?;
        parameters.set_default("database", database);
        Self::from_parameters(split_server(server, ':')?, parameters, login, base_directory)
    }

    fn from_parameters(
        server: (String, Option<String>, Option<u16>),
        mut parameters: Parameters,
        login: &Login,
        base_directory: &Path,
    ) -> Result<Self> {
        let (host, instance, port) = server;
        let host = parameters.take_text(&["servername", "host"]).unwrap_or(host);
        let host = if ["", ".", "(local)"].contains(&host.as_str()) { "localhost".to_owned() } else { host };
        let password = parameters.take_text(&["password", "pwd"]).map(Secret::new);
        let method = parameters.take_text(&["authentication"]).unwrap_or_default().to_lowercase().replace(' ', "");
        let integrated_security = parameters.take_text(&["integratedsecurity", "trustedconnection"]);
        if integrated_security.is_some_and(|value| !matches!(value.to_lowercase().as_str(), "false" | "no"))
            || parameters.take_text(&["domain"]).is_some()
            || !["", "sqlpassword", "notspecified"].contains(&method.as_str())
        {
            let fix = "create a SQL Server login, and set `user` and `password` to it";
            return Err(Error::new("requests Windows or Entra authentication, which is not supported", fix));
        }
        let (requested_encryption, requests_verification) = read_encryption(&mut parameters)?;
        let encryption = requested_encryption.unwrap_or(EncryptionLevel::Required);
        let ca_path = parameters.take_text(&["sslrootcert", "certificate", "trustservercertificateca"]);
        let ca_path =
            ca_path.map(|path| require_readable_file("sslrootcert", base_directory.join(path))).transpose()?;
        let name_in_certificate = parameters.take_text(&["hostnameincertificate"]);
        let should_verify_certificate = match requests_verification {
            _ if encryption == EncryptionLevel::Strict || ca_path.is_some() => true,
            _ if encryption == EncryptionLevel::Off => false,
            Some(should_verify_certificate) => should_verify_certificate,
            None => requested_encryption.is_some() || name_in_certificate.is_some() || !is_local_host(&host),
        };
        let has_read_only_intent =
            match parameters.take_text(&["applicationintent"]).map(|intent| intent.to_lowercase()).as_deref() {
                None | Some("readwrite") => false,
                Some("readonly") => true,
                Some(other) => {
                    return Err(create_invalid_parameter_error("applicationIntent", other, "ReadOnly or ReadWrite"));
                }
            };
        let settings = Self {
            port: parameters.take_text(&["port", "portnumber"]).map(|port| parse_port(&port)).transpose()?.or(port),
            instance: parameters.take_text(&["instancename", "instance"]).or(instance),
            database: parameters
                .take_text(&["database", "databasename", "initialcatalog", "dbname"])
                .unwrap_or_default(),
            user: require_user(login.user.clone().or(parameters.take_text(&["user", "username", "userid", "uid"])))?,
            password: login.password.clone().or(password).unwrap_or_default(),
            application_name: parameters
                .take_text(&["applicationname", "appname", "app"])
                .unwrap_or_else(|| "rowcast".to_owned()),
            has_read_only_intent,
            is_multi_subnet: parameters.take_flag(&["multisubnetfailover"])? == Some(true),
            name_in_certificate,
            host,
            encryption,
            should_verify_certificate,
            ca_path,
        };
        reject_unsupported_parameters(&parameters)?;
        Ok(settings)
    }

    /// `remainder` follows the scheme of `sqlserver://user:password@host:port/database?key=value`.
    fn from_url(remainder: &str, login: &Login, base_directory: &Path) -> Result<Self> {
        let url = Url::parse(&format!("sqlserver://{remainder}")).ok();
        let url = url.filter(|url| url.fragment().is_none() && !url.path().contains(['@', ';'])).ok_or_else(|| {
            Error::new(
                "is not a URL such as sqlserver://host:1433/database?encrypt=true",
                "correct the URL, and set a password with special characters in `password` instead",
            )
        })?;

        let mut parameters = parse_url_parameters(&url)?;
        parameters.set_default("user", &percent_decode(url.username()));
        parameters.set_default("password", &percent_decode(url.password().unwrap_or_default()));
        // Microsoft's Go driver takes the database as a parameter, and the path as the instance.
        let path_key = if parameters.contains_name("database") { "instance" } else { "database" };
        parameters.set_default(path_key, &percent_decode(url.path().trim_start_matches('/')));
        let host = percent_decode(url.host_str().unwrap_or_default().trim_matches(['[', ']']));
        Self::from_parameters(
            (host, None, url.port().filter(|port| *port != DEFAULT_PORT)),
            parameters,
            login,
            base_directory,
        )
    }

    /// The settings for the server that a login was routed to, which may be named as `host\instance`.
    pub fn with_redirect(&self, server: &str, port: u16) -> Self {
        let host = server.split('\\').next().unwrap_or_default().to_owned();
        // Azure routes to a host some levels below the wildcard's domain, with a certificate for that level.
        let domain = self.name_in_certificate.as_ref().and_then(|name| name.strip_prefix('*'));
        let is_in_domain = domain.is_some_and(|domain| host.to_lowercase().ends_with(&domain.to_lowercase()));
        let name_in_certificate = self.name_in_certificate.clone().filter(|_| !is_in_domain);
        Self { host, port: Some(port), name_in_certificate, ..self.clone() }
    }

    /// Returns `host\instance` or `host:port`, which is part of the stored database address.
    pub fn format_server(&self) -> String {
        match (&self.instance, self.port) {
            (Some(instance), None) => format!("{}\\{instance}", self.host),
            (_, port) => format!("{}:{}", self.host, port.unwrap_or(DEFAULT_PORT)),
        }
    }

    /// Converts the settings for tiberius, without a command timeout.
    pub fn build_config(&self) -> Config {
        let mut config = Config::new();
        config.host(&self.host);
        match (&self.instance, self.port) {
            (Some(instance), None) => config.instance_name(instance),
            (_, port) => config.port(port.unwrap_or(DEFAULT_PORT)),
        }
        if !self.database.is_empty() {
            config.database(&self.database);
        }
        config.authentication(AuthMethod::sql_server(&self.user, self.password.expose_secret()));
        config.application_name(&self.application_name);
        config.encryption(self.encryption);
        match &self.ca_path {
            Some(path) => config.trust_cert_ca(path.display()),
            None if self.should_verify_certificate => {}
            None => config.trust_cert(),
        }
        if let Some(name) = &self.name_in_certificate {
            // A wildcard requires a certificate with that wildcard, which matches any name in its domain.
            config.hostname_in_certificate(name.replacen('*', "any", 1));
        }
        config.readonly(self.has_read_only_intent);
        config.multi_subnet_failover(self.is_multi_subnet);
        // The liveness check replaces the timeout, so a query may run for any duration.
        config.command_timeout(None);
        // A surrogate pair that a column's length limit truncated would otherwise fail its page on every poll.
        config.lossy_utf16_decoding(true);
        config
    }
}

/// Returns the encryption level and whether to verify the certificate. Each is `None` if it is not specified.
fn read_encryption(parameters: &mut Parameters) -> Result<(Option<EncryptionLevel>, Option<bool>)> {
    use EncryptionLevel::{Off, Required, Strict};
    let should_trust_certificate = parameters.take_flag(&["trustservercertificate"])?;
    let should_verify_certificate = parameters
        .take_flag(&["verifyservercertificate"])?
        .max(should_trust_certificate.map(|should_trust_certificate| !should_trust_certificate));
    let [encrypt, mode] = [&["encrypt", "ssl", "usessl"][..], &["sslmode"]]
        .map(|keys| parameters.take_text(keys).map(|value| value.to_lowercase()));
    Ok(match (encrypt.as_deref(), mode.as_deref()) {
        (None, None) => (None, should_verify_certificate),
        (Some(_), Some(_)) => return Err(Error::new("has both `encrypt` and `sslmode`", "remove one of them")),
        (Some("true" | "yes" | "mandatory"), _) => (Some(Required), should_verify_certificate),
        (Some("strict"), _) => (Some(Strict), should_verify_certificate),
        // As in Microsoft's drivers, the login is still encrypted.
        (Some("false" | "no" | "optional" | "disable"), _) | (_, Some("disable")) => {
            (Some(Off), should_verify_certificate)
        }
        (_, Some("allow" | "prefer" | "require")) => (Some(Required), should_verify_certificate.or(Some(false))),
        (_, Some("verify-ca" | "verify-full")) => (Some(Required), Some(true)),
        (Some(other), _) => {
            return Err(create_invalid_parameter_error("encrypt", other, "true, strict or false"));
        }
        (_, Some(other)) => {
            return Err(create_invalid_parameter_error("sslmode", other, "disable, require or verify-full"));
        }
    })
}

fn require_user(user: Option<String>) -> Result<String> {
    user.ok_or_else(|| Error::new("has no user", "add `user` and `password` to `connection`"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(url: &str) -> Result<Settings> {
        Settings::parse(&Login { url: Secret::new(url), ..Login::default() }, Path::new(env!("CARGO_MANIFEST_DIR")))
    }

    #[test]
    fn equivalent_connection_strings_parse_to_equal_settings() {
        let expected = parse("sqlserver://me:%C5%9Fi%3Bf%7Dre%27@db.example:1444/shop").unwrap();
        assert_eq!(
            (expected.format_server().as_str(), expected.password.expose_secret()),
            ("db.example:1444", "şi;f}re'")
        );
        for url in [
            "jdbc:sqlserver://db.example:1444;databaseName=shop;user=me;password={şi;f}}re'};loginTimeout=30",
            "jdbc:sqlserver://;serverName=db.example;portNumber=1444;database=shop;user=me;password={şi;f}}re'};",
            "jdbc:jtds:sqlserver://db.example:1444/shop;user=me;password={şi;f}}re'}",
            "Server=tcp:db.example, 1444; Initial Catalog = shop; User ID=me; Password='şi;f}re'''; Encrypt=True",
            "Data Source=db.example,1444;Database=other;Database=shop;UID=me;PWD=\"şi;f}re'\";Integrated Security=false",
        ] {
            assert_eq!(parse(url).unwrap(), expected, "{url}");
        }
    }

    #[test]
    fn instance_is_looked_up_only_without_port() {
        for (url, server, expected_address) in [
            (r"jdbc:sqlserver://db\SALES;user=me", r"db\SALES", "db:1434"),
            (r"jdbc:sqlserver://db;instanceName=SALES;user=me", r"db\SALES", "db:1434"),
            (r"Server=.\SALES;UID=me", r"localhost\SALES", "localhost:1434"),
            (r"jdbc:sqlserver://db\SALES:1500;user=me", "db:1500", "db:1500"),
            (r"Server=db;UID=me", "db:1433", "db:1433"),
        ] {
            let settings = parse(url).unwrap();
            assert_eq!(
                (settings.format_server().as_str(), settings.build_config().get_addr().as_str()),
                (server, expected_address),
                "{url}"
            );
        }
    }

    #[test]
    fn certificate_is_verified_by_default_except_on_loopback() {
        use EncryptionLevel::{Off, Required, Strict};
        for (remainder, encryption, should_verify_certificate) in [
            ("db.example", Required, true),
            ("localhost", Required, false),
            ("[::1]", Required, false),
            ("localhost;serverName=db.example", Required, true),
            ("localhost;encrypt=true", Required, true),
            ("db.example;trustServerCertificate=true", Required, false),
            ("db.example;trustServerCertificate=true;sslrootcert=Cargo.toml", Required, true),
            ("db.example;trustServerCertificate=true;encrypt=strict", Strict, true),
            ("db.example;encrypt=false", Off, false),
        ] {
            let settings = parse(&format!("jdbc:sqlserver://{remainder};user=me")).unwrap();
            assert_eq!(
                (settings.encryption, settings.should_verify_certificate),
                (encryption, should_verify_certificate),
                "{remainder}"
            );
        }
    }

    #[test]
    fn url_parameters_match_jdbc_properties() {
        for (parameters, properties) in [
            ("encrypt=strict", "encrypt=strict"),
            ("encrypt=true", "encrypt=true"),
            ("sslmode=verify-full&trustServerCertificate=true", "encrypt=true"),
            ("sslmode=disable", "encrypt=false"),
            (
                "hostNameInCertificate=db&ApplicationIntent=ReadOnly",
                "hostNameInCertificate=db;applicationIntent=ReadOnly",
            ),
            (
                "app+name=x&connection+timeout=5",
                "applicationName=x;responseBuffering=full;columnEncryptionSetting=Disabled",
            ),
        ] {
            let expected = parse(&format!("jdbc:sqlserver://localhost;databaseName=shop;user=me;{properties}"));
            assert_eq!(parse(&format!("sqlserver://me@localhost/shop?{parameters}")).unwrap(), expected.unwrap());
        }
        assert_eq!(parse("sqlserver://me@db/SALES?database=shop").unwrap().format_server(), r"db\SALES");
        for remainder in
            ["?sslcert=a.pem", "?encrypt=true&sslmode=disable", "?loginTimeout=1;encrypt=strict", ";encrypt=strict"]
        {
            assert!(parse(&format!("sqlserver://me@db/shop{remainder}")).is_err(), "{remainder}");
        }
    }

    #[test]
    fn redirect_within_wildcard_domain_verifies_new_host() {
        let settings = parse("jdbc:sqlserver://shop.db.test;user=me;hostNameInCertificate=*.db.test").unwrap();
        let redirected_settings = settings.with_redirect(r"node.Worker.DB.test\a1", 11000);
        assert_eq!(
            (
                redirected_settings.format_server().as_str(),
                redirected_settings.name_in_certificate,
                redirected_settings.should_verify_certificate
            ),
            ("node.Worker.DB.test:11000", None, true)
        );
        assert_eq!(settings.with_redirect("node.otherdb.test", 1).name_in_certificate.unwrap(), "*.db.test");
    }

    #[test]
    fn unsupported_parameters_are_rejected_without_printing_password() {
        for (remainder, cause) in [
            ("Integrated Security=SSPI", "Windows or Entra"),
            ("Authentication=Active Directory Password", "Windows or Entra"),
            ("trustStore=a.jks", "trustStore"),
            ("Failover Partner=other", "Failover Partner"),
            ("columnEncryptionSetting=Enabled", "columnEncryptionSetting"),
            ("ApplicationIntent=Read", "applicationIntent=read"),
            ("Encrypt=maybe", "encrypt=maybe"),
            ("Password=op;en", "key=value"),
            ("Password={op;en", "key=value"),
            ("Server=db,op;", "port"),
        ] {
            let message = parse(&format!("Server=db;UID=me;{remainder}")).unwrap_err().to_string();
            assert!(message.contains(cause) && !message.contains("op;"), "{message}");
        }
    }
}
