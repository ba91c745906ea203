//! Parses the `auth` block, and adds its credentials to requests.

mod oauth2;
mod schemes;
mod token_request;
mod tokens;

pub use schemes::Auth;
pub use token_request::TokenRequest;
pub use tokens::{Issuer, TokenGrant};
