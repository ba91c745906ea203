//! Cron schedules against the system clock. Time zone transitions are covered by the scheduler's unit tests.

use chrono::{TimeDelta, Timelike, Utc};

use crate::support::api::MockApi;
use crate::support::environment::TestEnvironment;
use crate::support::{rows, wait_until};

fn build_scheduled_config(api: &MockApi, schedule: &str) -> String {
    rows::build_rows_listener(&api.build_target_block("")).replace("interval = 100 ms", schedule)
}

#[test]
fn schedule_triggers_repeatedly() {
    let api = MockApi::new();
    let environment = TestEnvironment::new(&build_scheduled_config(&api, "schedule = \"* * * * * *\""));
    environment.write_file("in/0.csv", rows::build_user_csv(0..1, 1));
    let _agent = environment.start_agent();
    for id in 1..3 {
        api.wait_for_events(id);
        environment.write_file(&format!("in/{id}.csv"), rows::build_user_csv(id..id + 1, 1));
    }
    api.wait_for_events(3);
    rows::assert_ids_delivered_once(&api, 0..3);
}

#[test]
fn run_missed_while_stopped_executes_once_at_next_startup() {
    // The agent must stop before `due_time`. If the machine is too slow for that, retry with a larger margin.
    let try_first_start = |margin_seconds| {
        let due_time = (Utc::now() + TimeDelta::seconds(margin_seconds)).with_timezone(&chrono_tz::Asia::Kathmandu);
        let daily_schedule = format!("{} {} {} * * *", due_time.second(), due_time.minute(), due_time.hour());
        let api = MockApi::new();
        let environment = TestEnvironment::new(&build_scheduled_config(
            &api,
            &format!("schedule = \"{daily_schedule}\", timezone = Asia/Kathmandu"),
        ));
        environment.write_file("in/first.csv", rows::build_user_csv(0..2, 1));
        let agent = environment.start_agent();
        wait_until("the schedule starts", || environment.read_log().contains(" run "));
        agent.stop_process();
        (Utc::now() + TimeDelta::seconds(1) < due_time).then_some((api, environment, due_time))
    };
    let (api, environment, due_time) = [4, 15, 60].into_iter().find_map(try_first_start).unwrap();
    assert!(environment.read_log().contains(&due_time.format("the next run is at %a %F %T+05:45").to_string()));
    assert_eq!(api.get_event_count(), 0, "an existing file must not be read before the scheduled time");

    wait_until("the scheduled time has passed", || Utc::now() > due_time);
    let agent = environment.start_agent();
    environment.wait_for_log("catching up on the run missed at");
    environment.wait_for_log("2 rows sent");
    agent.stop_process();

    environment.write_file("in/second.csv", rows::build_user_csv(2..4, 1));
    let agent = environment.start_agent();
    environment.wait_for_log(&(due_time + TimeDelta::days(1)).format("the next run is at %a %F %T").to_string());
    agent.stop_process();
    rows::assert_ids_delivered_once(&api, 0..2);
}

#[test]
fn schedule_continues_after_clock_is_set_back() {
    let api = MockApi::new();
    let environment =
        TestEnvironment::new(&build_scheduled_config(&api, "schedule = \"* * * * * *\"")).with_fake_clock("+365d");
    environment.write_file("in/0.csv", rows::build_user_csv(0..1, 1));
    let agent = environment.start_agent();
    api.wait_for_events(1);
    environment.write_file("clock-offset", "+0");
    environment.wait_for_log("the system clock was set back");
    environment.write_file("in/1.csv", rows::build_user_csv(1..2, 1));
    api.wait_for_events(2);
    agent.stop_process();
    rows::assert_ids_delivered_once(&api, 0..2);
}

#[test]
fn cron_step_can_start_at_single_value() {
    let environment = TestEnvironment::new(&build_scheduled_config(&MockApi::new(), "schedule = \"5/15 * * * *\""));
    environment.run_command(&["check", "--offline"]).assert_exit_code(0);
}

#[test]
fn unitless_duration_is_rejected_unless_multiple_of_1000_milliseconds() {
    let api = MockApi::new();
    let check_settings = |settings: &str| {
        TestEnvironment::new(&build_scheduled_config(&api, settings)).run_command(&["check", "--offline"])
    };
    check_settings("interval = 5")
        .assert_exit_code(2)
        .assert_output_contains("interval: 5 has no unit")
        .assert_output_contains("`5 seconds`");
    check_settings("archiveRetention = \"30\"")
        .assert_exit_code(2)
        .assert_output_contains("archiveRetention: 30 has no unit");
    check_settings("interval = 5000, settle = 0").assert_exit_code(0);
}
