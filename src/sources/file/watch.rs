//! Wakes a listener when a local file is closed or moved into its directory. All listeners share one watcher thread.
//! Watching only reduces latency: polling detects every file that it misses.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex};

use notify::event::{AccessKind, CreateKind, ModifyKind, RenameMode};
use notify::{Config, Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::Notify;

use crate::runtime::lock_mutex;

/// Locked separately from `WATCHER`, whose methods wait for the thread that reads this map.
static SUBSCRIPTIONS: LazyLock<Mutex<HashMap<PathBuf, Vec<Subscription>>>> = LazyLock::new(Mutex::default);
static WATCHER: Mutex<Option<RecommendedWatcher>> = Mutex::new(None);

struct Subscription {
    notifier: Arc<Notify>,
    is_recursive: bool,
}

/// A subscription to the events of one directory. Dropping it unsubscribes.
pub struct Watch {
    directory: PathBuf,
    notifier: Arc<Notify>,
}

impl Watch {
    /// Signals `notifier` for each new file in `directory`. Fails if the directory is missing or an inotify limit is
    /// reached.
    pub fn start_watch(directory: &Path, is_recursive: bool, notifier: &Arc<Notify>) -> notify::Result<Self> {
        let watch = Self { directory: directory.canonicalize()?, notifier: notifier.clone() };
        let mut slot = lock_mutex(&WATCHER);
        let watcher = match &mut *slot {
            Some(watcher) => watcher,
            empty_slot => {
                let event_kinds = EventKindMask::ACCESS_CLOSE | EventKindMask::MODIFY_NAME | EventKindMask::CREATE;
                let config = Config::default().with_event_kinds(event_kinds).with_follow_symlinks(false);
                empty_slot.insert(RecommendedWatcher::new(dispatch_event, config)?)
            }
        };
        let has_recursive_subscription = {
            let mut subscriptions_by_path = lock_mutex(&SUBSCRIPTIONS);
            let subscriptions = subscriptions_by_path.entry(watch.directory.clone()).or_default();
            subscriptions.push(Subscription { notifier: notifier.clone(), is_recursive });
            subscriptions.iter().any(|subscription| subscription.is_recursive)
        };
        watcher.watch(
            &watch.directory,
            if has_recursive_subscription { RecursiveMode::Recursive } else { RecursiveMode::NonRecursive },
        )?;
        drop(slot);
        Ok(watch)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut watcher = lock_mutex(&WATCHER);
        let mut subscriptions_by_path = lock_mutex(&SUBSCRIPTIONS);
        let Some(subscriptions) = subscriptions_by_path.get_mut(&self.directory) else { return };
        subscriptions.retain(|subscription| !Arc::ptr_eq(&subscription.notifier, &self.notifier));
        if subscriptions.is_empty() {
            subscriptions_by_path.remove(&self.directory);
            drop(subscriptions_by_path);
            _ = watcher.as_mut().map(|watcher| watcher.unwatch(&self.directory));
        }
    }
}

fn dispatch_event(event: notify::Result<Event>) {
    let Ok(event) = event else { return };
    let subscriptions_by_path = lock_mutex(&SUBSCRIPTIONS);
    if event.need_rescan() {
        return subscriptions_by_path.values().flatten().for_each(|subscription| subscription.notifier.notify_one());
    }
    let is_new_file_event = matches!(
        event.kind,
        EventKind::Access(AccessKind::Close(_))
            | EventKind::Modify(ModifyKind::Name(RenameMode::To))
            | EventKind::Create(CreateKind::File | CreateKind::Folder)
    );
    for path in event.paths.iter().filter(|_| is_new_file_event) {
        for (depth, directory) in path.ancestors().skip(1).enumerate() {
            let subscriptions = subscriptions_by_path.get(directory).into_iter().flatten();
            subscriptions
                .filter(|subscription| depth == 0 || subscription.is_recursive)
                .for_each(|subscription| subscription.notifier.notify_one());
        }
    }
}
