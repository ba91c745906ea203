//! Determines which files are completely written, claims them, and queues them for the reader.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, Instant};

use super::claim::{MAX_EAGER_COPY_BYTES, MAX_PACKED_BYTES, StoredClaim};
use super::content::{self, OverwriteGuard, read_metadata};
use super::listing::{ListedFile, MarkerState};
use super::registry::{Record, Stage, Storage};
use super::source_state::FileSourceState;
use super::version::identify_version;
use crate::clients::directory::{FileMetadata, WriterStatus};
use crate::diagnostics::{Error, Result, text};
use crate::state::WriteBatch;

/// Files are claimed in groups, with one commit for each group. The first group is small, to minimize the latency of
/// the first rows.
const FIRST_GROUP_SIZE: usize = 16;
const MAX_GROUP_SIZE: usize = 1024;
const MAX_GROUP_BYTES: u64 = 4 << 20;

/// The reason why a file is not claimed yet.
#[derive(Clone, Debug, PartialEq)]
pub enum WaitReason {
    Marker,
    Writer,
    /// Contains the time at which the `settle` delay expires, if the file does not change.
    Unstable(Instant),
    /// The download is deferred until earlier claims are released.
    DiskSpace,
    Unreadable(Error),
}

/// For each waiting path, its metadata and the time at which that metadata was first observed.
pub type FileObservations = HashMap<String, (FileMetadata, Instant)>;

/// Claims the files of one listing.
pub struct FileClaimer<'a> {
    pub source: &'a FileSourceState,
    pub observations: &'a mut FileObservations,
    /// The time of the listing. One reference time for all files preserves the order of those that become stable
    /// together.
    pub listed_at: Instant,
}

impl FileClaimer<'_> {
    /// Claims every completely written file. Returns the paths of the other files, each with its `WaitReason`.
    pub fn claim_files(mut self, files: Vec<ListedFile>) -> Result<Vec<(String, WaitReason)>> {
        let (source, previous_observations) = (self.source, std::mem::take(self.observations));
        for file in &files {
            if let Some(observation) =
                previous_observations.get(&file.path).filter(|(metadata, _)| *metadata == file.metadata)
            {
                self.observations.insert(file.path.clone(), *observation);
            }
        }
        let (mut files, mut waiting_files, mut group_size) = (files.into_iter(), Vec::new(), FIRST_GROUP_SIZE);
        let mut is_out_of_space = false;
        while files.len() > 0 {
            let _mutation_guard = source.lock_mutations();
            let (mut group, mut outcome) = (ClaimGroup::new(source), Ok(()));
            for file in files.by_ref().take(group_size) {
                // Preserves the order: once a file exceeds the available space, no later file is claimed.
                let wait_reason = self.find_wait_reason(&file).or(is_out_of_space.then_some(WaitReason::DiskSpace));
                match wait_reason.map_or_else(|| group.add_file(&file), |wait_reason| Ok(Some(wait_reason))) {
                    Ok(wait_reason) => {
                        is_out_of_space |= wait_reason == Some(WaitReason::DiskSpace);
                        waiting_files.extend(wait_reason.map(|wait_reason| (file.path, wait_reason)));
                    }
                    Err(error) if error.is_transient => outcome = Err(error),
                    Err(error) => waiting_files.push((file.path, WaitReason::Unreadable(error))),
                }
                if outcome.is_err() || group.byte_count >= MAX_GROUP_BYTES {
                    break;
                }
            }
            group.commit_claims()?;
            source.lock_registry().unclaimed_count = files.len() + waiting_files.len();
            source.notify_workers();
            outcome?;
            if source.is_local() {
                group_size = MAX_GROUP_SIZE.min(2 * group_size);
            }
        }
        Ok(waiting_files)
    }

    fn find_wait_reason(&mut self, file: &ListedFile) -> Option<WaitReason> {
        let settings = &self.source.settings;
        let has_marker = match file.marker {
            MarkerState::Missing => return Some(WaitReason::Marker),
            MarkerState::Unused => false,
            MarkerState::Present => true,
            // The marker may belong to the previous version, which is still being delivered.
            MarkerState::Older => self
                .source
                .lock_registry()
                .get_current_record(&file.path)
                .is_none_or(|existing_record| existing_record.metadata == file.metadata),
        };
        let stable_duration = match self.source.directory.get_writer_status(&file.path) {
            WriterStatus::Open => return Some(WaitReason::Writer),
            _ if has_marker || settings.settle_delay.is_zero() => return None,
            WriterStatus::Closed if !settings.should_always_delay => return None,
            WriterStatus::PermissionDenied(stable_duration) => {
                self.source
                    .context
                    .monitor
                    .set_note("CAP_LEASE", build_missing_capability_warning(settings.settle_delay));
                stable_duration.saturating_sub(self.listed_at.elapsed())
            }
            WriterStatus::Closed | WriterStatus::Unknown => Duration::ZERO,
        };
        let (_, first_observed_at) =
            *self.observations.entry(file.path.clone()).or_insert((file.metadata, self.listed_at));
        let remaining_delay =
            settings.settle_delay.saturating_sub(stable_duration.max(self.listed_at - first_observed_at));
        (!remaining_delay.is_zero()).then(|| WaitReason::Unstable(self.listed_at + remaining_delay))
    }
}

/// Claims that share a pack file and a commit.
struct ClaimGroup<'a> {
    source: &'a FileSourceState,
    members: Vec<GroupMember>,
    pack: Vec<u8>,
    byte_count: u64,
}

struct GroupMember {
    record: Record,
    previous_storage: Storage,
    pack_offset: Option<u64>,
    has_new_content: bool,
}

impl<'a> ClaimGroup<'a> {
    fn new(source: &'a FileSourceState) -> Self {
        Self { source, members: Vec::new(), pack: Vec::new(), byte_count: 0 }
    }

    /// Returns `None` if the file was added or no longer exists.
    fn add_file(&mut self, listed_file: &ListedFile) -> Result<Option<WaitReason>> {
        let (source, size) = (self.source, listed_file.metadata.size);
        source.ensure_running()?;
        let existing_record = source.lock_registry().get_current_record(&listed_file.path).cloned();
        if let Some(existing_record) = existing_record.as_ref().filter(|existing_record| {
            existing_record.metadata == listed_file.metadata && !existing_record.needs_verification()
        }) {
            if existing_record.is_idle() && !source.is_finished(existing_record) {
                source.lock_registry().resume_record(existing_record.id);
            }
            return Ok(None);
        }
        let is_space_pending = || {
            !self.members.is_empty()
                || source.lock_registry().records.values().any(|other_record| !other_record.is_idle())
        };
        if !source.is_local() && source.claims.ensure_budget(size).is_err() && is_space_pending() {
            return Ok(Some(WaitReason::DiskSpace));
        }
        let Some(file) = source.fetch_file(&listed_file.path, size)? else { return Ok(None) };
        let convert_error = |error| content::convert_read_error(&listed_file.path, &error);
        let descriptor_metadata = read_metadata(&file).map_err(convert_error)?;
        let metadata = if source.is_local() {
            Some(descriptor_metadata)
        } else {
            source.directory.get_metadata(&listed_file.path)?
        };
        if metadata != Some(listed_file.metadata) || descriptor_metadata.size != size {
            return Ok(Some(WaitReason::Writer));
        }
        let Ok(guard) = OverwriteGuard::new(&file, descriptor_metadata, size) else {
            return Ok(Some(WaitReason::Writer));
        };
        let record = match identify_version(source, listed_file, &file, existing_record.as_ref()) {
            Ok(record) => record,
            Err(_) if !guard.is_intact(&file) => return Ok(Some(WaitReason::Writer)),
            Err(error) => return source.ensure_running().and(Err(convert_error(error))),
        };
        let previous_record = existing_record.filter(|existing_record| existing_record.id == record.id);
        let mut member = GroupMember {
            has_new_content: previous_record
                .as_ref()
                .is_none_or(|previous_record| previous_record.digest != record.digest),
            previous_storage: record.claim.storage,
            pack_offset: None,
            record,
        };
        let pack_length = self.pack.len();
        let is_stored = !member.has_new_content
            || !source.uses_claims()
            || self.store_content(&mut member, &file, previous_record.as_ref()).is_ok();
        if !is_stored || !guard.is_intact(&file) {
            self.pack.truncate(pack_length);
            member.release_new_storage(source);
            return Ok(Some(WaitReason::Writer));
        }
        self.byte_count += size;
        self.members.push(member);
        Ok(None)
    }

    /// If no storage is available, the file is read from the input directory, and `protection` retries and reports the
    /// error.
    fn store_content(
        &mut self,
        member: &mut GroupMember,
        file: &File,
        previous_record: Option<&Record>,
    ) -> std::io::Result<()> {
        let (claims, record) = (&self.source.claims, &mut member.record);
        let size = record.metadata.size;
        let create_copy = || claims.create_copy(file, size).ok();
        if let (Storage::Copy(name), Some(previous_record)) = (record.claim.storage, previous_record)
            && claims.extend_copy(name, file, previous_record.metadata.size..size).is_ok()
        {
            return Ok(());
        }
        let is_same_inode =
            previous_record.is_some_and(|previous_record| previous_record.metadata.file_id == record.metadata.file_id);
        if is_same_inode && matches!(record.claim.storage, Storage::Link(_)) {
            return Ok(());
        }
        let storage = if size <= MAX_PACKED_BYTES {
            let offset = self.pack.len();
            self.pack.resize(offset + size as usize, 0);
            file.read_exact_at(&mut self.pack[offset..], 0)?;
            member.pack_offset = Some(offset as u64);
            None
        } else if !self.source.is_local() {
            claims.create_link(file, size).map(Storage::Copy).or_else(create_copy)
        } else {
            // Copying a growing file at each poll would take quadratic time.
            let is_copied_now = size <= MAX_EAGER_COPY_BYTES && !is_same_inode;
            let storage =
                is_copied_now.then(create_copy).flatten().or_else(|| claims.create_link(file, 0).map(Storage::Link));
            let metadata = file.metadata()?;
            if matches!(storage, Some(Storage::Link(_))) {
                record.metadata.changed_at = FileMetadata::from(&metadata).changed_at;
            }
            // A file that was replaced while it was hashed exists only as long as it is open.
            storage.or_else(|| (metadata.nlink() == 0).then(create_copy).flatten())
        };
        record.claim.storage = storage.unwrap_or_default();
        Ok(())
    }

    fn commit_claims(mut self) -> Result<()> {
        let source = self.source;
        let packed_count = self.members.iter().filter(|member| member.pack_offset.is_some()).count();
        let create_pack = || source.claims.create_file(&mut &self.pack[..], self.pack.len() as u64, packed_count).ok();
        let (pack_name, mut writes) = ((packed_count > 0).then(create_pack).flatten(), WriteBatch::default());
        for GroupMember { record, pack_offset, .. } in &mut self.members {
            if let Some((name, offset)) = pack_name.zip(*pack_offset) {
                record.claim.storage = Storage::Packed(name, offset);
            }
            if source.uses_claims() {
                StoredClaim::write_record(record, &mut writes);
            } else if !source.lock_registry().records.contains_key(&record.id) {
                writes.put_json(source.get_record_key(record.id), record);
            }
        }
        if let Err(error) = source.commit_writes(writes) {
            self.members.iter().for_each(|member| member.release_new_storage(source));
            return Err(error);
        }
        self.members.into_iter().for_each(|member| member.register_record(source));
        Ok(())
    }
}

impl GroupMember {
    fn release_new_storage(&self, source: &FileSourceState) {
        if self.record.claim.storage != self.previous_storage {
            source.claims.release_storage(self.record.claim.storage);
        }
    }

    fn register_record(self, source: &FileSourceState) {
        let Self { mut record, previous_storage, has_new_content, .. } = self;
        let (id, storage, mut registry) = (record.id, record.claim.storage, source.lock_registry());
        // The reader may have advanced since the record was copied.
        if let Some(current_record) = registry.records.get(&id) {
            (record.position, record.activity) = (current_record.position.clone(), current_record.activity);
            record.stage = match &current_record.stage {
                _ if has_new_content => Stage::Reading,
                Stage::Retained => Stage::Delivered,
                stage => stage.clone(),
            };
        }
        let is_resumed = has_new_content || record.is_idle();
        registry.insert_record(record);
        if is_resumed {
            registry.resume_record(id);
        }
        if has_new_content && source.uses_claims() {
            registry.unprotected_claims.entry(id).or_insert_with(Instant::now);
        }
        drop(registry);
        if storage != previous_storage {
            source.claims.release_storage(previous_storage);
        }
    }
}

/// Returns the warning that, without `CAP_LEASE`, other users' files are delayed by `settle_delay`.
pub fn build_missing_capability_warning(settle_delay: Duration) -> Error {
    let settle_delay = text::format_duration(settle_delay);
    Error::new(
        format!("rowcast cannot detect writers of other users' files, so each must stay unchanged for {settle_delay}"),
        "give rowcast the capability CAP_LEASE, as its systemd unit does",
    )
}
