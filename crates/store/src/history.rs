//! The history: a small profile of each hour, which stays when retention deletes the hour's rows.
//!
//! What a profile holds is the analysis's business. An hour has one for each variant of the settings.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::objects::Object;
use crate::{Error, FORMAT, Result, Store, layout};

const MAGIC: &[u8] = b"GPUBLHIS";
const NAME: &str = "profile.";

fn key(hour: i64, variant: &str) -> String {
    format!("{}/{}/{NAME}{variant}", layout::HISTORY, layout::partition(hour))
}

impl Store {
    /// Each stored profile with its hour and its variant, the oldest first.
    fn profile_files(&self) -> Result<Vec<(i64, String, Object)>> {
        let mut objects = self.objects.list(layout::HISTORY)?;
        objects.sort_by_key(|object| object.modified_ns);
        let own = objects.into_iter().filter_map(|object| {
            let variant = object.key.rsplit('/').next()?.strip_prefix(NAME)?;
            let is_own = variant.bytes().all(|byte| byte.is_ascii_hexdigit());
            Some((layout::hour_of_key(&object.key).filter(|_| is_own)?, variant.to_owned(), object))
        });
        Ok(own.collect())
    }

    /// The variants that each hour has a profile of, the one written last at the end.
    pub fn profiles(&self) -> Result<BTreeMap<i64, Vec<String>>> {
        let mut hours = BTreeMap::<_, Vec<_>>::new();
        for (hour, variant, _) in self.profile_files()? {
            hours.entry(hour).or_default().push(variant);
        }
        Ok(hours)
    }

    /// An hour's profile. It is an error if that is missing, damaged, or of a newer format.
    pub fn profile(&self, hour: i64, variant: &str) -> Result<Bytes> {
        let key = key(hour, variant);
        let bytes = self.objects.get(&key)?;
        let path = self.objects.path(&key);
        let parts = bytes.strip_prefix(MAGIC).and_then(|rest| {
            let (format, rest) = rest.split_first_chunk()?;
            Some((u32::from_le_bytes(*format), rest.split_first_chunk()?))
        });
        let (format, (checksum, body)) =
            parts.ok_or_else(|| Error::damaged(&path, "it is no profile"))?;
        Error::refuse_newer(&path, format)?;
        match crc32fast::hash(body) == u32::from_le_bytes(*checksum) {
            true => Ok(bytes.slice_ref(body)),
            false => Err(Error::damaged(&path, "its checksum is wrong")),
        }
    }

    /// Stores an hour's profile for good, in place of the one of this variant before it. `variant` is in hex.
    pub fn put_profile(&self, hour: i64, variant: &str, body: &[u8]) -> Result<()> {
        let key = key(hour, variant);
        let checksum = crc32fast::hash(body).to_le_bytes();
        self.put_cached(&key, [MAGIC, &FORMAT.to_le_bytes(), &checksum, body].concat().into())?;
        match self.objects.settle(&key) {
            // A purge has come between, and nothing was kept.
            Err(error) if error.is_not_found() => Ok(()),
            settled => settled,
        }
    }

    /// Deletes the profiles of some hours. Those whose rows are still there are made again when they are needed.
    pub(crate) fn drop_profiles(&self, of_hour: impl Fn(i64) -> bool) -> Result<()> {
        let mut unwanted = self.profile_files()?.into_iter().filter(|(hour, ..)| of_hour(*hour));
        unwanted.try_for_each(|(.., object)| self.objects.delete(&object.key))
    }
}
