//! Where a span ran.

use serde::{Deserialize, Serialize};

use crate::{Name, Vocabulary, Word};

/// A span's name in its service.
#[allow(missing_docs)]
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Operation {
    pub service: Name,
    pub name: Name,
}

/// Where a span ran, and for a call, what ran there. The sites of calls are the replicas.
#[derive(Debug, Default, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Site {
    pub service: Name,
    pub pod: Option<Name>,
    pub host: Option<Name>,
    /// What tells processes on one host apart.
    pub instance: Option<Name>,
    pub gpu_uuid: Option<Name>,
    pub gpu_index: Option<u32>,
    pub mapped_gpu: Option<Name>,
    pub model: Option<Name>,
    pub version: Option<Name>,
    /// The name of the call's span.
    pub entry: Option<Name>,
}

impl Site {
    /// What people call this process.
    pub fn process(&self) -> String {
        match (&self.pod, &self.host, self.gpu_index) {
            (Some(pod), ..) => pod.to_string(),
            (None, Some(host), Some(index)) => format!("{} on {host}/{index}", self.service),
            (None, Some(host), None) => format!("{} on {host}", self.service),
            (None, None, _) => self.service.to_string(),
        }
    }
}

/// A [`Site`] in the words of a [`Vocabulary`], which is quick to make and to look up.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SiteKey {
    pub(crate) service: Word,
    pub(crate) pod: Option<Word>,
    pub(crate) host: Option<Word>,
    pub(crate) instance: Option<Word>,
    pub(crate) gpu_uuid: Option<Word>,
    pub(crate) gpu_index: Option<u32>,
    pub(crate) mapped_gpu: Option<Word>,
    pub(crate) model: Option<Word>,
    pub(crate) version: Option<Word>,
    pub(crate) entry: Option<Word>,
}

impl SiteKey {
    /// The site, spelt out.
    pub fn site(&self, vocabulary: &Vocabulary) -> Site {
        let name = |word: Option<Word>| word.map(|word| vocabulary.name(word).clone());
        Site {
            service: vocabulary.name(self.service).clone(),
            pod: name(self.pod),
            host: name(self.host),
            instance: name(self.instance),
            gpu_uuid: name(self.gpu_uuid),
            gpu_index: self.gpu_index,
            mapped_gpu: name(self.mapped_gpu),
            model: name(self.model),
            version: name(self.version),
            entry: name(self.entry),
        }
    }
}
