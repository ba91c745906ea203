//! Crashes while the router stores uploads, deletes configurations and encrypts passwords.

use serde_json::json;

use super::sweep::{Failpoint, sweep_failpoints};
use crate::router::{
    IMPORTS_PATH, MULTIPART_HEADER, RouterClient, build_config, build_import, encode_multipart, start_router,
    with_field,
};
use crate::shared_state::cluster::StateDatabase;
use crate::support::api::MockResponse;
use crate::support::environment::TestEnvironment;
use crate::support::ftp_login::FtpLoginRecorder;
use crate::support::http::AdminClient;
use crate::support::unomi::Unomi;
use crate::support::wait_until;

#[test]
fn unacknowledged_upload_is_imported_completely_or_not_at_all() {
    for (name, is_stored) in [("router.before_upload_rename", false), ("router.after_upload_rename", true)] {
        let unomi = Unomi::start_mock();
        let (environment, agent, client) = start_router(&unomi, "");
        client.save_config(IMPORTS_PATH, &build_import("a", None));
        agent.stop_process();
        let body = encode_multipart(&[("importConfigId", "a"), ("file", &unomi.qualify_emails("ann@,1\nbob@,1\n"))]);
        let start_upload = || {
            let client = RouterClient::connect_to_agent(&environment);
            client.start_request(&format!("POST {IMPORTS_PATH}/oneshot"), &[MULTIPART_HEADER], &body)
        };
        Failpoint::new(name, 1).crash_agent(&environment, start_upload).expect(name);
        let (_agent, client) = RouterClient::start_agent(&environment);
        client.upload_file("a", &unomi.qualify_emails("eve@,2\n")).assert_status(200);
        client.wait_for_executions(if is_stored { 2 } else { 1 }, IMPORTS_PATH, "a");
        assert_eq!(unomi.list_profiles().len(), if is_stored { 3 } else { 1 }, "{name}");
    }
}

#[test]
fn recreated_configuration_does_not_import_upload_of_deleted_configuration() {
    sweep_failpoints(&["router.after_configuration_deletion", "router.after_upload_archiving"], |failpoint| {
        let unomi = Unomi::start_mock();
        unomi.lock_server().set_interceptor(|_| Some(MockResponse::from_status(503)));
        let (environment, agent, client) = start_router(&unomi, "");
        client.save_config(IMPORTS_PATH, &build_import("a", None));
        client.upload_file("a", &unomi.qualify_emails("ann@,1\n")).assert_status(200);
        agent.stop_process();
        failpoint.crash_agent(&environment, || {
            RouterClient::connect_to_agent(&environment).start_request(&format!("DELETE {IMPORTS_PATH}/a"), &[], "")
        })?;
        unomi.lock_server().set_interceptor(|_| None);
        let (_agent, client) = RouterClient::start_agent(&environment);
        client.save_config(IMPORTS_PATH, &build_import("a", None));
        client.upload_file("a", &unomi.qualify_emails("bob@,2\n")).assert_status(200);
        wait_until("the new upload is imported", || unomi.list_profile_properties().to_string().contains("bob@"));
        assert_eq!(unomi.list_profile_properties(), json!([{ "email": "bob@", "age": 2 }]));
        Some(())
    });
}

fn rotate_key(state_block: &str, failpoint: &Failpoint) -> Option<()> {
    let (unomi, ftp, environment) = (Unomi::start_mock(), FtpLoginRecorder::start_server(), TestEnvironment::new(""));
    let configure_keys = |keys: &str| {
        let settings = format!("{}uploadPath = uploads\n{keys}", ftp.build_hosts_setting());
        environment.write_config(&(build_config(&unomi, &settings) + state_block));
    };
    configure_keys("encryptionKey = first-encryption-key");
    let (agent, client) = RouterClient::start_agent(&environment);
    client.save_config(IMPORTS_PATH, &with_field(build_import("a", Some(&ftp.build_uri("s3cret"))), "active", false));
    agent.stop_process();
    configure_keys("encryptionKey = second-encryption-key, previousEncryptionKey = first-encryption-key");
    failpoint.crash_run(&environment)?;
    configure_keys("encryptionKey = second-encryption-key");
    let (_agent, client) = RouterClient::start_agent(&environment);
    client.save_config(IMPORTS_PATH, &with_field(client.get_config(IMPORTS_PATH, "a"), "active", true));
    ftp.assert_login_password("s3cret");
    Some(())
}

#[test]
fn key_rotation_is_complete_after_its_commit() {
    sweep_failpoints(&["local_store.after_commit"], |failpoint| rotate_key("", failpoint));
    sweep_failpoints(&["postgres_store.after_value_replacement"], |failpoint| {
        rotate_key(&StateDatabase::new().build_state_block("a"), failpoint)
    });
}

#[test]
fn admin_token_is_generated_again() {
    sweep_failpoints(&["admin_token.before_rename"], |failpoint| {
        let environment = TestEnvironment::new(&build_config(&Unomi::start_mock(), ""));
        let start_request = || AdminClient::from_environment(&environment).start_request("GET /api/listeners", &[]);
        failpoint.crash_agent(&environment, start_request)?;
        let _agent = environment.start_agent();
        AdminClient::from_environment(&environment).send_request("GET /api/listeners").assert_status(200);
        Some(())
    });
}
