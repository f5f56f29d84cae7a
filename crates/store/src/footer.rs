//! The checksum of a Parquet footer. Without it, a flipped bit in a column's statistics would hide
//! rows from a query, unnoticed.
//!
//! It lies in the four bytes before the footer, where other readers do not look. Every later format
//! must keep it there, or this release would take the file for a damaged one.

/// A Parquet file ends with its footer's length and `PAR1`.
const ENDING: usize = 8;
const CHECKSUM: usize = 4;

/// How many of a file's last bytes are the checksum and the footer, as those bytes say.
pub fn length(tail: &[u8]) -> Option<usize> {
    let length = tail.last_chunk::<ENDING>()?.first_chunk()?;
    Some(CHECKSUM + u32::from_le_bytes(*length) as usize + ENDING)
}

/// Adds the checksum to a whole Parquet file. No offset in the footer points past it.
pub fn seal(file: &mut Vec<u8>) {
    if let Some(length) = length(file) {
        let start = file.len() + CHECKSUM - length;
        let checksum = crc32fast::hash(&file[start..]);
        file.splice(start..start, checksum.to_le_bytes());
    }
}

/// The footer among a file's last bytes, if it is as it was written.
pub fn checked(tail: &[u8]) -> Option<&[u8]> {
    let sealed = &tail[tail.len().checked_sub(length(tail)?)?..];
    let (checksum, footer) = sealed.split_first_chunk::<CHECKSUM>()?;
    (crc32fast::hash(footer) == u32::from_le_bytes(*checksum))
        .then(|| &footer[..footer.len() - ENDING])
}
