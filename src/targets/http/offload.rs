//! Offloads requests to a second thread at high request rates. That thread has its own connections, because waking a
//! task across threads for each read and write would cost more than it saves.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures_util::StreamExt;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};

use crate::contracts::{Request, SendOutcome, Target};
use crate::runtime::{lock_mutex, threads};

/// This many requests within `HIGH_LOAD_WINDOW` use about a third of one thread's CPU time.
const HIGH_LOAD_REQUEST_COUNT: usize = 2000;
const HIGH_LOAD_WINDOW: Duration = Duration::from_millis(100);
/// With fewer in-flight requests, each offloaded request would wake an idle thread.
const MIN_IN_FLIGHT_COUNT: usize = 4;

static RUNTIME: LazyLock<Handle> = LazyLock::new(|| threads::spawn_runtime_thread("offload"));

type OffloadedRequest = (Request, oneshot::Sender<SendOutcome>);

/// Balances requests between `primary` and a secondary target on another thread, under high load only.
pub struct OffloadingTarget<T, F> {
    primary: T,
    /// Creates the same target with separate connections, or returns `None` if offloading is not useful.
    open_secondary: F,
    secondary: OnceLock<Option<mpsc::UnboundedSender<OffloadedRequest>>>,
    meter: Mutex<LoadMeter>,
    in_flight_counts: [AtomicUsize; 2],
}

impl<T, F: Fn() -> Option<Arc<dyn Target>>> OffloadingTarget<T, F> {
    /// `open_secondary` is called at most once, when offloading is first needed.
    pub fn new(primary: T, open_secondary: F) -> Self {
        let meter = Mutex::new(LoadMeter { window_start: Instant::now(), request_count: 0, is_high_load: false });
        Self { primary, open_secondary, secondary: OnceLock::new(), meter, in_flight_counts: Default::default() }
    }

    /// Returns the channel to the secondary thread, if the next request should be offloaded.
    fn select_secondary(&self) -> Option<&mpsc::UnboundedSender<OffloadedRequest>> {
        let is_high_load = lock_mutex(&self.meter).record_request(Instant::now);
        let [primary_count, secondary_count] = self.in_flight_counts.each_ref().map(|count| count.load(Relaxed));
        let start_secondary = || {
            let (target, (request_sender, request_receiver)) = ((self.open_secondary)()?, mpsc::unbounded_channel());
            RUNTIME.spawn(serve_requests(target, request_receiver));
            Some(request_sender)
        };
        (is_high_load && primary_count >= MIN_IN_FLIGHT_COUNT && primary_count > secondary_count)
            .then(|| self.secondary.get_or_init(start_secondary).as_ref())?
    }
}

#[async_trait]
impl<T: Target, F: Fn() -> Option<Arc<dyn Target>> + Send + Sync> Target for OffloadingTarget<T, F> {
    async fn send_request(&self, request: Request) -> SendOutcome {
        let secondary = self.select_secondary();
        let _guard = InFlightGuard::new(&self.in_flight_counts[usize::from(secondary.is_some())]);
        let Some(request_sender) = secondary else { return self.primary.send_request(request).await };
        let (outcome_sender, outcome) = oneshot::channel();
        _ = request_sender.send((request, outcome_sender));
        outcome.await.expect("the secondary thread returns an outcome for each request")
    }
}

/// Cancels an attempt as soon as its caller is dropped, as on the primary thread.
async fn serve_requests(target: Arc<dyn Target>, mut request_receiver: mpsc::UnboundedReceiver<OffloadedRequest>) {
    let handle_request = async |(request, mut outcome_sender): OffloadedRequest| {
        let outcome = tokio::select! {
            biased;
            () = outcome_sender.closed() => return,
            outcome = target.send_request(request) => outcome,
        };
        _ = outcome_sender.send(outcome);
    };
    futures_util::stream::poll_fn(|context| request_receiver.poll_recv(context))
        .for_each_concurrent(None, handle_request)
        .await;
}

struct LoadMeter {
    window_start: Instant,
    request_count: usize,
    is_high_load: bool,
}

impl LoadMeter {
    /// Returns true if the last complete sample of `HIGH_LOAD_REQUEST_COUNT` requests was a high load.
    fn record_request(&mut self, now: impl FnOnce() -> Instant) -> bool {
        self.request_count += 1;
        if self.request_count == HIGH_LOAD_REQUEST_COUNT {
            let now = now();
            *self =
                Self { window_start: now, request_count: 0, is_high_load: now - self.window_start <= HIGH_LOAD_WINDOW };
        }
        self.is_high_load
    }
}

struct InFlightGuard<'a>(&'a AtomicUsize);

impl<'a> InFlightGuard<'a> {
    fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Relaxed);
        Self(count)
    }
}

impl Drop for InFlightGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use futures_util::future::join_all;

    use super::*;

    /// Returns the request's key and whether it ran on the secondary thread. Never completes for the key 0.
    struct EchoTarget(mpsc::UnboundedSender<oneshot::Receiver<()>>);

    #[async_trait]
    impl Target for EchoTarget {
        async fn send_request(&self, request: Request) -> SendOutcome {
            let is_secondary = std::thread::current().name() == Some("offload");
            let (_drop_guard, drop_receiver) = oneshot::channel();
            if is_secondary {
                _ = self.0.send(drop_receiver);
            }
            if request.idempotency_key == 0 {
                std::future::pending::<()>().await;
            }
            tokio::task::yield_now().await;
            SendOutcome::Rejected { response: request.idempotency_key.to_string(), is_too_large: is_secondary }
        }
    }

    /// Also returns a receiver for each attempt on the secondary thread, which closes when that attempt is dropped.
    fn create_target(is_high_load: bool) -> (impl Target, mpsc::UnboundedReceiver<oneshot::Receiver<()>>) {
        let (attempt_sender, attempts) = mpsc::unbounded_channel();
        let target = OffloadingTarget::new(EchoTarget(attempt_sender.clone()), move || {
            Some(Arc::new(EchoTarget(attempt_sender.clone())) as _)
        });
        target.meter.lock().unwrap().is_high_load = is_high_load;
        (target, attempts)
    }

    fn create_request(key: u128) -> Request {
        Request { route: Default::default(), bodies: Vec::new(), idempotency_key: key, item_retry_count: 0 }
    }

    #[tokio::test]
    async fn offloading_requires_high_load_and_concurrency_and_preserves_outcomes() {
        for (is_high_load, request_count, should_offload) in [(true, 20, true), (true, 4, false), (false, 20, false)] {
            let (target, _) = create_target(is_high_load);
            let mut counts_by_thread = [0, 0];
            for (key, outcome) in
                (1..).zip(join_all((1..=request_count).map(|key| target.send_request(create_request(key)))).await)
            {
                let SendOutcome::Rejected { response: outcome, is_too_large: is_secondary } = outcome else {
                    panic!("{outcome:?}")
                };
                assert_eq!(outcome, key.to_string());
                counts_by_thread[usize::from(is_secondary)] += 1;
            }
            assert!(
                counts_by_thread[0] >= MIN_IN_FLIGHT_COUNT && (counts_by_thread[1] > 0) == should_offload,
                "{counts_by_thread:?}"
            );
        }
    }

    #[tokio::test]
    async fn dropped_request_is_cancelled_on_secondary_thread() {
        let (target, mut attempts) = create_target(true);
        let mut pending_requests = join_all((0..=MIN_IN_FLIGHT_COUNT).map(|_| target.send_request(create_request(0))));
        assert!((&mut pending_requests).now_or_never().is_none());
        let drop_receiver = attempts.recv().await.unwrap();
        drop(pending_requests);
        assert!(tokio::time::timeout(Duration::from_secs(60), drop_receiver).await.is_ok());
    }

    #[test]
    fn high_load_flag_follows_request_rate() {
        let mut now = Instant::now();
        let mut meter = LoadMeter { window_start: now, request_count: 0, is_high_load: false };
        let high_load_counts = [5000, 50_000, 5000].map(|rate| {
            let mut record_request = |_| {
                now += Duration::from_secs(1) / rate;
                meter.record_request(|| now)
            };
            (0..HIGH_LOAD_REQUEST_COUNT).map(&mut record_request).filter(|is_high_load| *is_high_load).count()
        });
        assert_eq!(high_load_counts, [0, 1, HIGH_LOAD_REQUEST_COUNT - 1]);
    }
}
