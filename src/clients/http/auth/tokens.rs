//! Caches and renews expiring tokens. Concurrent requests share one renewal and its result.

use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use async_trait::async_trait;
use reqwest::header::{HeaderName, HeaderValue};
use tokio::time::Instant;

use crate::clients::http::error::RequestError;
use crate::runtime::lock_mutex;

/// A token is renewed when a quarter of its lifetime remains, or this duration if that is shorter.
const MAX_RENEWAL_MARGIN: Duration = Duration::from_secs(300);
/// After a failed renewal, a valid token is used for this duration before the next attempt.
const RENEWAL_RETRY_DELAY: Duration = Duration::from_secs(5);
/// The lifetime of a token whose issuer specifies none, so that it is used until it is rejected.
const MAX_TOKEN_LIFETIME: Duration = Duration::from_secs(365 * 86_400);
/// While new tokens get 403 too, the cause is a missing permission, and a token is renewed at most this often.
const FORBIDDEN_RENEWAL_INTERVAL: Duration = Duration::from_secs(30);

/// An authorization server that issues tokens.
#[async_trait]
pub trait Issuer: Send + Sync {
    /// Returns the issuer's name for messages, without secrets.
    fn get_description(&self) -> String;

    /// Requests a new token. An error is `Retry` or `Hold`, because it is never caused by a row.
    async fn issue_token(&self) -> Result<TokenGrant, RequestError>;
}

/// A new token, as the name and value of a request header.
pub struct TokenGrant {
    pub name: HeaderName,
    pub value: HeaderValue,
    /// `None` if the issuer does not specify it.
    pub lifetime: Option<Duration>,
}

/// A cached token, as the name and value of a request header.
#[derive(Clone)]
pub struct Token {
    pub name: HeaderName,
    pub value: HeaderValue,
    /// Distinguishes this token from earlier ones, even if the issuer returns the same value again.
    pub serial: u64,
    renewal_time: Instant,
    expiry_time: Instant,
}

#[derive(Default)]
struct State {
    token: Option<Token>,
    /// The number of completed renewals, including failed ones.
    renewal_count: u64,
    last_renewal_result: Option<Result<Token, RequestError>>,
    /// The serial of the last token that a 403 replaced, and when. It is cleared when a later token is accepted.
    last_403_renewal: Option<(u64, Instant)>,
}

/// Stores the current token of one issuer.
pub struct TokenCache {
    issuer: Box<dyn Issuer>,
    shared_state: Mutex<State>,
    renewal_lock: tokio::sync::Mutex<()>,
}

impl TokenCache {
    /// No token is requested until the first call of `get_token`.
    pub fn new(issuer: Box<dyn Issuer>) -> Self {
        Self { issuer, shared_state: Mutex::default(), renewal_lock: tokio::sync::Mutex::default() }
    }

    /// Returns the issuer's name for messages, without secrets.
    pub fn get_description(&self) -> String {
        self.issuer.get_description()
    }

    fn lock_state(&self) -> MutexGuard<'_, State> {
        lock_mutex(&self.shared_state)
    }

    /// Returns true if a 403 for the token `serial` should cause a renewal. See `FORBIDDEN_RENEWAL_INTERVAL`.
    pub fn allow_renewal_on_403(&self, serial: u64) -> bool {
        let mut state = self.lock_state();
        match state.last_403_renewal {
            Some((replaced_serial, _)) if serial <= replaced_serial => true,
            Some((_, replacement_time)) if replacement_time.elapsed() < FORBIDDEN_RENEWAL_INTERVAL => false,
            _ => {
                state.last_403_renewal = Some((serial, Instant::now()));
                true
            }
        }
    }

    /// Resets the limit on renewals after a 403, if the token `serial` is newer than the replaced one.
    pub fn record_acceptance(&self, serial: u64) {
        self.lock_state().last_403_renewal.take_if(|(replaced_serial, _)| serial > *replaced_serial);
    }

    /// Removes the cached token, unless it has been replaced since the token `serial`.
    pub fn discard_token(&self, serial: u64) {
        self.lock_state().token.take_if(|token| token.serial == serial);
    }

    /// Returns a valid token other than `rejected_serial`, and renews it if necessary.
    pub async fn get_token(&self, rejected_serial: Option<u64>) -> Result<Token, RequestError> {
        let (valid_token, observed_renewal_count) = {
            let mut state = self.lock_state();
            state.token.take_if(|token| Some(token.serial) == rejected_serial || token.expiry_time <= Instant::now());
            (state.token.clone(), state.renewal_count)
        };
        let _renewal_guard = match valid_token {
            Some(token) if Instant::now() < token.renewal_time => return Ok(token),
            // While the token is valid, only the request that renews it waits for the new one.
            Some(token) => match self.renewal_lock.try_lock() {
                Ok(guard) => guard,
                Err(_) => return Ok(token),
            },
            None => self.renewal_lock.lock().await,
        };
        if let State { renewal_count, last_renewal_result: Some(result), .. } = &*self.lock_state()
            && *renewal_count > observed_renewal_count
        {
            return result.clone();
        }
        self.renew_token().await
    }

    async fn renew_token(&self) -> Result<Token, RequestError> {
        let request_time = Instant::now();
        let grant = self.issuer.issue_token().await;
        let mut state = self.lock_state();
        state.renewal_count += 1;
        let result = grant.map(|TokenGrant { name, value, lifetime }| {
            let lifetime = lifetime.unwrap_or(MAX_TOKEN_LIFETIME).min(MAX_TOKEN_LIFETIME);
            let expiry_time = request_time + lifetime;
            Token {
                name,
                value,
                serial: state.renewal_count,
                renewal_time: expiry_time - MAX_RENEWAL_MARGIN.min(lifetime / 4),
                expiry_time,
            }
        });
        state.last_renewal_result = Some(result.clone());
        match (result, &mut state.token) {
            (Ok(token), cached_token) => Ok(cached_token.insert(token).clone()),
            (Err(_), Some(token)) if Instant::now() < token.expiry_time => {
                token.renewal_time = Instant::now() + RENEWAL_RETRY_DELAY;
                Ok(token.clone())
            }
            (Err(error), _) => Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

    use futures_util::future::join_all;
    use reqwest::header::ACCEPT;

    use super::*;
    use crate::diagnostics::Error;

    #[derive(Default)]
    struct CountingIssuer {
        call_count: AtomicU64,
        is_unavailable: AtomicBool,
    }

    #[async_trait]
    impl Issuer for Arc<CountingIssuer> {
        fn get_description(&self) -> String {
            "counting issuer".into()
        }

        async fn issue_token(&self) -> Result<TokenGrant, RequestError> {
            let number = self.call_count.fetch_add(1, SeqCst) + 1;
            tokio::task::yield_now().await;
            match self.is_unavailable.load(SeqCst) {
                true => Err(RequestError::Hold(Error::new("the issuer is unavailable", ""))),
                false => {
                    Ok(TokenGrant { name: ACCEPT, value: number.into(), lifetime: Some(Duration::from_secs(3600)) })
                }
            }
        }
    }

    /// Returns the token serial for each of 20 concurrent requests, or 0 for a failure.
    async fn get_tokens_concurrently(token_cache: &TokenCache, rejected_serial: Option<u64>) -> Vec<u64> {
        let results = join_all((0..20).map(|_| token_cache.get_token(rejected_serial))).await;
        results.into_iter().map(|result| result.map_or(0, |token| token.serial)).collect()
    }

    #[tokio::test]
    async fn concurrent_requests_share_one_renewal_and_one_failure() {
        let issuer = Arc::new(CountingIssuer::default());
        let token_cache = TokenCache::new(Box::new(issuer.clone()));
        assert_eq!(get_tokens_concurrently(&token_cache, None).await, [1; 20]);
        assert_eq!(get_tokens_concurrently(&token_cache, Some(1)).await, [2; 20]);
        assert_eq!(
            get_tokens_concurrently(&token_cache, Some(1)).await,
            [2; 20],
            "a late rejection of token 1 must not cause a renewal"
        );
        issuer.is_unavailable.store(true, SeqCst);
        assert_eq!(get_tokens_concurrently(&token_cache, Some(2)).await, [0; 20]);
        assert_eq!(issuer.call_count.load(SeqCst), 3);
    }

    #[tokio::test]
    async fn valid_token_is_used_during_pending_or_failed_renewal() {
        let issuer = Arc::new(CountingIssuer::default());
        let token_cache = TokenCache::new(Box::new(issuer.clone()));
        let force_renewal = || token_cache.lock_state().token.as_mut().unwrap().renewal_time = Instant::now();
        get_tokens_concurrently(&token_cache, None).await;
        force_renewal();
        assert_eq!(get_tokens_concurrently(&token_cache, None).await[..2], [2, 1]);
        force_renewal();
        issuer.is_unavailable.store(true, SeqCst);
        assert_eq!(get_tokens_concurrently(&token_cache, None).await, [2; 20]);
        assert_eq!(issuer.call_count.load(SeqCst), 3);
    }
}
