//! Serves the status page's static assets, which are embedded in the executable. The page loads all data from `/api`.

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;

const JAVASCRIPT_CONTENT_TYPE: &str = "text/javascript; charset=utf-8";
const CSS_CONTENT_TYPE: &str = "text/css; charset=utf-8";

const ASSETS: [(&str, &str, &str); 11] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/page/icon.svg", "image/svg+xml", include_str!("page/icon.svg")),
    ("/page/page.css", CSS_CONTENT_TYPE, include_str!("page/page.css")),
    ("/page/card.css", CSS_CONTENT_TYPE, include_str!("page/card.css")),
    ("/page/main.js", JAVASCRIPT_CONTENT_TYPE, include_str!("page/main.js")),
    ("/page/api.js", JAVASCRIPT_CONTENT_TYPE, include_str!("page/api.js")),
    ("/page/card.js", JAVASCRIPT_CONTENT_TYPE, include_str!("page/card.js")),
    ("/page/dom.js", JAVASCRIPT_CONTENT_TYPE, include_str!("page/dom.js")),
    ("/page/format.js", JAVASCRIPT_CONTENT_TYPE, include_str!("page/format.js")),
    ("/page/dead-letters.js", JAVASCRIPT_CONTENT_TYPE, include_str!("page/dead-letters.js")),
    ("/page/plot.js", JAVASCRIPT_CONTENT_TYPE, include_str!("page/plot.js")),
];

/// Returns one route per asset. None requires a token.
pub fn build_routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    ASSETS.into_iter().fold(Router::new(), |router, (path, content_type, content)| {
        router.route(path, get(async move || ([(CONTENT_TYPE, content_type)], content)))
    })
}
