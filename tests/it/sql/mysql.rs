//! Tests features that are specific to Oracle MySQL.

use super::{ID_SLIDER, SqlFixture, create_table, insert_rows_at};
use crate::support::database::{Database, Engine};

#[test]
fn caching_sha2_password_first_login_succeeds_with_and_without_tls() {
    let db = Database::new(Engine::MySql);
    create_table(&db, "$STAMP");
    insert_rows_at(&db, 0..1, "NULL");
    let (user, password) = (format!("'{}'@'%'", db.name), "şifre, longer than the server's nonce of 20 bytes");
    let query = "query = \"SELECT 1 AS n, CURRENT_USER() AS note\", sliderType = none";
    for (ssl_mode, tls_requirement) in [("DISABLED", "NONE"), ("REQUIRED", "SSL")] {
        // A new user is not cached, so the first login uses full authentication and the second uses the fast path.
        db.execute_sql(&format!(
            "CREATE USER {user} IDENTIFIED WITH caching_sha2_password BY \"{password}\" REQUIRE {tls_requirement};
             GRANT SELECT ON t TO {user}"
        ));
        let login = format!(
            "connection {{ url = \"{}?sslMode={ssl_mode}\", user = {}, password = \"{password}\" }}",
            db.url, db.name
        );
        let fixture = SqlFixture::new(&db, &[query, &login]);
        fixture.run_once();
        fixture.run_once();
        assert_eq!(fixture.api.get_event_values("/data/note"), [0; 2].map(|_| format!("{}@%", db.name)));
        db.execute_sql(&format!("DROP USER {user}"));
    }
}

#[test]
fn prepared_transaction_is_awaited_after_its_session_closes() {
    let db = Database::new(Engine::MySql);
    create_table(&db, "$STAMP");
    db.execute_sql(&format!("XA START '{0}'; INSERT INTO t (n) VALUES (0); XA END '{0}'; XA PREPARE '{0}'", db.name));
    super::transactions::assert_late_commit_is_delivered(&db, ID_SLIDER, || {
        db.execute_sql(&format!("XA COMMIT '{}'", db.name))
    });
}
