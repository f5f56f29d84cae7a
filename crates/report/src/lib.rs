//! x
#![allow(missing_docs)]
pub struct Context<'a> {
    pub zone: &'a jiff::tz::TimeZone,
    pub command: &'a str,
}
pub fn write(
    _: &gpublame_analysis::findings::Report,
    _: &Context,
    p: &std::path::Path,
) -> std::io::Result<std::path::PathBuf> {
    Ok(p.into())
}
