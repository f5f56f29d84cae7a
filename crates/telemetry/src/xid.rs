//! The one definition of a new XID error, for the batch job, the live alerts and the exported rules.
//!
//! The XID gauge keeps its last code after the GPU has recovered, so only a change is an event.

/// The code of an XID error that happened between two samples of one GPU.
///
/// `earlier` is None when there is no earlier sample: a code that is there from the first sample on
/// is of unknown age. It is `Some(None)` when the earlier sample had no XID field, as with
/// exporters that leave the series out until the first error.
pub fn new_code(earlier: Option<Option<f64>>, now: Option<f64>) -> Option<u32> {
    let earlier = earlier?;
    now.filter(|&code| code > 0.0 && Some(code) != earlier).map(|code| code as u32)
}

/// Whether a code reports a fault of the GPU or its driver. The others are an application's own: a bad
/// instruction or address, a program that was stopped, and a memory page that was retired in good time.
pub fn is_gpu_fault(code: u32) -> bool {
    !matches!(code, 0 | 13 | 31 | 43 | 45 | 63 | 68 | 69 | 92)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_code_that_an_earlier_sample_lacked_is_new() {
        assert_eq!(new_code(Some(Some(0.0)), Some(79.0)), Some(79));
        assert_eq!(new_code(Some(Some(48.0)), Some(79.0)), Some(79));
        assert_eq!(new_code(Some(None), Some(79.0)), Some(79));
        assert_eq!(new_code(None, Some(79.0)), None);
        assert_eq!(new_code(Some(Some(79.0)), Some(79.0)), None);
        assert_eq!(new_code(Some(Some(79.0)), Some(0.0)), None);
        assert_eq!(new_code(Some(Some(79.0)), None), None);
    }
}
