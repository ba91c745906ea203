//! The `response` block, and the 2xx responses that are not deliveries by default.
//!
//! The order is: the first matching rule, then `items`, then the defaults.

use reqwest::StatusCode;

use super::expression::{Expression, RESPONSE_VARIABLES, ResponseVariables};
use super::items::ItemRules;
use crate::clients::http::{BodyError, BufferedResponse, FailureFlags, RequestError};
use crate::config::Setting;
use crate::contracts::{RETRY_FIX, RetryCause, SendOutcome};
use crate::diagnostics::{Error, text};

const ITEMS_FIX: &str = "set `response.items` in the target, so that only the failed rows are retried or dead-lettered";
const HTML_FIX: &str = "check the target's `url` and credentials; if this page does confirm a delivery, \
                        accept it in `response.rules`";

#[derive(Clone, Copy)]
enum Action {
    Accept,
    Retry,
    Reject,
    Hold,
}

struct Rule {
    condition: Expression,
    action: Action,
}

/// Classifies responses according to a target's `response` block.
#[derive(Default)]
pub struct ResponsePolicy {
    rules: Vec<Rule>,
    items: Option<ItemRules>,
    /// The expressions' strings that contain upper case, which make `headers['Retry-After']` case-insensitive.
    header_aliases: Vec<String>,
}

/// A response to classify.
struct ResponseContext<'a> {
    /// The URL for messages, without secrets.
    url: &'a str,
    response: &'a BufferedResponse,
    row_count: usize,
}

impl ResponsePolicy {
    /// Returns the default policy if `setting` is unset. Invalid rules are reported and omitted.
    pub fn parse(setting: &Setting) -> Self {
        let block = setting.get_section();
        let rules: Vec<Rule> =
            block.get("rules").get_list().unwrap_or_default().iter().filter_map(parse_rule).collect();
        let items = ItemRules::parse(&block.get("items"));
        let expressions =
            rules.iter().map(|rule| &rule.condition).chain(items.iter().flat_map(ItemRules::iter_expressions));
        let strings = expressions.flat_map(Expression::split_at_quotes);
        let header_aliases = strings.filter(|string| string.contains(char::is_uppercase)).map(str::to_owned).collect();
        Self { rules, items, header_aliases }
    }

    /// True if `response.items.retry` is set.
    pub fn can_retry_items(&self) -> bool {
        self.items.as_ref().is_some_and(ItemRules::can_retry)
    }

    /// Returns `None` for a response outside 2xx that matches no rule.
    pub fn classify_response(&self, url: &str, response: &BufferedResponse, row_count: usize) -> Option<SendOutcome> {
        let context = ResponseContext { url, response, row_count };
        let variables = ResponseVariables::new(response, &self.header_aliases);
        let is_success = response.status.is_success();
        for (index, rule) in self.rules.iter().enumerate() {
            match rule.condition.evaluate_condition(&variables) {
                Ok(true) => return Some(context.apply_action(rule.action, index)),
                Err(error) if is_success && !error.is_missing_field => {
                    let cause = format!("`response.rules[{index}]` cannot be evaluated ({})", error.message);
                    return Some(context.hold_on_evaluation_error(&cause, "correct the rule, and reload or restart"));
                }
                Ok(false) | Err(_) => {}
            }
        }
        is_success.then(|| match &self.items {
            Some(items) => context.apply_items(items, &variables),
            None => context.apply_defaults(),
        })
    }
}

fn parse_rule(setting: &Setting) -> Option<Rule> {
    let block = setting.get_optional_section()?;
    let condition = Expression::parse(&block.get("when").require_value("when = \"status == 409\""), RESPONSE_VARIABLES);
    let actions =
        [("accept", Action::Accept), ("retry", Action::Retry), ("reject", Action::Reject), ("hold", Action::Hold)];
    let action = block.get("action").require_value("action = accept").parse_choice(&actions);
    Some(Rule { condition: condition?, action: action? })
}

impl ResponseContext<'_> {
    fn format_message(&self, cause: &str) -> String {
        format!("{cause}: {} returned {}", self.url, text::truncate_text(&self.response.format_excerpt(), 300))
    }

    fn build_outcome(&self, error: RequestError) -> SendOutcome {
        error.apply_retry_after(self.url, self.response).into()
    }

    fn hold_rows(&self, cause: &str, fix: &str) -> SendOutcome {
        self.build_outcome(RequestError::Hold(Error::new(self.format_message(cause), fix)))
    }

    fn create_rejection(&self) -> RequestError {
        let is_too_large = self.response.status == StatusCode::PAYLOAD_TOO_LARGE;
        RequestError::Rejected { response: self.response.format_excerpt(), is_too_large }
    }

    /// A body error takes precedence over `cause`, which is then only its consequence.
    fn hold_on_evaluation_error(&self, cause: &str, fix: &str) -> SendOutcome {
        match &self.response.body_error {
            Some(error) => self.hold_on_body_error(error),
            None => self.hold_rows(cause, fix),
        }
    }

    fn hold_on_body_error(&self, error: &BodyError) -> SendOutcome {
        let fix = match error {
            BodyError::TooLarge { .. } => "lower `batch.size`, or accept the status in `response.rules`",
            BodyError::Undecodable { .. } | BodyError::Interrupted => {
                "set the `Accept-Encoding` header to identity or gzip, or accept the status in `response.rules`"
            }
        };
        self.hold_rows(&error.to_string(), fix)
    }

    fn apply_action(&self, action: Action, rule_index: usize) -> SendOutcome {
        let format_cause = || format!("`response.rules[{rule_index}]` matched");
        match action {
            Action::Accept => SendOutcome::Delivered,
            // An explicit rejection overrides `Retry-After`.
            Action::Reject => self.create_rejection().into(),
            Action::Hold => {
                self.hold_rows(&format_cause(), "correct the cause that the response names, or change the rule")
            }
            Action::Retry => SendOutcome::Retry {
                cause: match self.response.status {
                    StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => RetryCause::Overloaded,
                    _ => RetryCause::Unknown,
                },
                error: Error::new_transient(self.format_message(&format_cause()), RETRY_FIX),
                retry_after: self.response.get_retry_after(),
            },
        }
    }

    fn apply_items(&self, items: &ItemRules, variables: &ResponseVariables) -> SendOutcome {
        match items.classify_rows(self.response, variables, self.row_count) {
            Ok(Some(outcomes)) => SendOutcome::PerRow(outcomes),
            // The request failed as a whole, so there are no failed items to list.
            Ok(None) if FailureFlags::from_text(&self.response.decode_text()).is_unsuccessful => {
                self.build_outcome(self.create_rejection())
            }
            Ok(None) if self.response.is_html(&self.response.decode_text()) => self.apply_defaults(),
            Ok(None) => SendOutcome::Delivered,
            Err(cause) => self.hold_on_evaluation_error(
                &cause,
                "correct `response.items`, or handle this response in `response.rules`; has() tests for a field",
            ),
        }
    }

    fn apply_defaults(&self) -> SendOutcome {
        let text = self.response.decode_text();
        let flags = FailureFlags::from_text(&text);
        let is_partial = flags.has_errors || self.response.status == StatusCode::MULTI_STATUS;
        if is_partial && self.row_count > 1 {
            self.hold_rows("some rows of a batch may have failed", ITEMS_FIX)
        } else if is_partial || flags.is_unsuccessful {
            self.build_outcome(self.create_rejection())
        } else if self.response.is_html(&text) {
            self.hold_rows("an HTML page, such as a login form, is not a delivery", HTML_FIX)
        } else {
            self.response.body_error.as_ref().map_or(SendOutcome::Delivered, |error| self.hold_on_body_error(error))
        }
    }
}
