//! The files of a model: one, or several named as `NAME-00001-of-00003.gguf`.
//!
//! Each has a header and tensors of its own. Only the first has the model's metadata.

use super::MOST_TENSORS;
use super::header::{Entry, Header};
use super::metadata::{Metadata, optional, required};
use super::stored::{Source, Stored};
use crate::files::UnchangedFile;
use crate::files::kinds::{GGUF, explained};
use crate::trace::require;
use crate::{Error, Result};
use std::collections::BTreeMap;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Is given the name of each other file of a model, before that is opened beside the first.
pub(in crate::models) type Fetch<'f> = &'f dyn Fn(&str) -> Result<()>;

/// For files that are all there.
pub(in crate::models) const LOCAL: Fetch<'static> = &|_| Ok(());

/// One file.
pub(in crate::models) struct Split {
    pub metadata: Metadata,
    entries: Vec<Entry>,
    source: Arc<Source>,
    /// Its place among the model's files, from zero.
    number: u16,
    count: u16,
}

impl Split {
    /// The first file of the model that the one at `path` belongs to.
    pub fn first(path: &Path, fetch: Fetch<'_>) -> Result<Split> {
        let named = Split::open(path)?;
        if named.number == 0 { Ok(named) } else { named.sibling(0, fetch) }
    }

    fn open(path: &Path) -> Result<Split> {
        let mut file = UnchangedFile::open(path)?;
        let fault = |cause| explained(Error::file(path, cause), path, GGUF);
        let Header { metadata, entries } =
            Header::read(BufReader::new(&mut file)).map_err(fault)?;
        let number = optional(&metadata, "split.no").map_err(fault)?.unwrap_or(0);
        // A file that was merged from several has a count of zero.
        let count = optional(&metadata, "split.count").map_err(fault)?.unwrap_or(0).max(1);
        let source = Arc::new(Source { path: path.into(), file });
        Ok(Split { metadata, entries, source, number, count })
    }

    /// The model's file with this `number`.
    fn sibling(&self, number: u16, fetch: Fetch<'_>) -> Result<Split> {
        let Split { source, count, .. } = self;
        let place = |number: u16| u32::from(number) + 1;
        let ending = |number| format!("-{:05}-of-{count:05}.gguf", place(number));
        let own = ending(self.number);
        let name = source.path.file_name().and_then(|name| name.to_str());
        let stem = name.and_then(|name| name.strip_suffix(&own)).ok_or_else(|| {
            let cause = format!("it is one of {count} files, so its name must end in {own}");
            Error::file(&source.path, cause)
        })?;
        let name = format!("{stem}{}", ending(number));
        fetch(&name)?;
        let other = Split::open(&source.path.with_file_name(name))?;
        if (other.number, other.count) != (number, *count) {
            let cause =
                format!("by its header it is file {} of {}", place(other.number), other.count);
            return Err(Error::file(&other.source.path, cause));
        }
        Ok(other)
    }

    /// The paths and the tensors of this first file and of all others.
    pub(super) fn tensors(
        &self,
        fetch: Fetch<'_>,
    ) -> Result<(Vec<PathBuf>, BTreeMap<String, Stored>)> {
        let (mut paths, mut tensors) = (Vec::new(), BTreeMap::new());
        let mut add = |split: &Split| {
            paths.push(split.source.path.clone());
            split.add_to(&mut tensors).map_err(|cause| Error::file(&split.source.path, cause))
        };
        add(self)?;
        for number in 1..self.count {
            add(&self.sibling(number, fetch)?)?;
        }
        self.check_total(tensors.len()).map_err(|cause| Error::file(&self.source.path, cause))?;
        Ok((paths, tensors))
    }

    fn add_to(&self, tensors: &mut BTreeMap<String, Stored>) -> Result<(), String> {
        let mut entries = Vec::from_iter(&self.entries);
        entries.sort_by_key(|entry| entry.offset);
        let mut end = 0;
        for entry @ Entry { name, offset, .. } in entries {
            let stored = Stored::new(&self.source, entry)?;
            // Otherwise a small file could ask for any amount of memory.
            require!(*offset >= end, "tensor {name:?} overlaps another");
            end = stored.end();
            require!(tensors.insert(name.clone(), stored).is_none(), "it has {name:?} twice");
            require!(tensors.len() <= MOST_TENSORS, "the model has over {MOST_TENSORS} tensors");
        }
        Ok(())
    }

    fn check_total(&self, found: usize) -> Result<(), String> {
        if self.count > 1 {
            let total: usize = required(&self.metadata, "split.tensors.count")?;
            require!(found == total, "its {} files have {found} tensors, not {total}", self.count);
        }
        Ok(())
    }
}
