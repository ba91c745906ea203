//! Discards the body of a request that is rejected before it is read.

use std::time::Duration;

use axum::extract::Request;
use axum::http::header::EXPECT;
use futures_util::StreamExt;

const DISCARD_TIMEOUT: Duration = Duration::from_secs(3);

/// Drains the request body for up to `DISCARD_TIMEOUT`. Otherwise a client that is still sending receives a connection
/// reset instead of the response, and many clients send credentials only after a 401.
pub async fn discard_body(request: Request) {
    if !request.headers().contains_key(EXPECT) {
        let mut body = request.into_body().into_data_stream();
        _ = tokio::time::timeout(DISCARD_TIMEOUT, async { while let Some(Ok(_)) = body.next().await {} }).await;
    }
}
