//! Shows a key's value as an attribute of the spans that bear its hash, so that a query can select by it.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int32Type;
use arrow_array::{DictionaryArray, RecordBatch, StringArray};
use arrow_schema::ArrowError;
use gpublame_telemetry::correlation::Correlation;
use gpublame_telemetry::mask;
use serde_json::{Map, Value};

/// A value of a key that the user has named, with its hash.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct KeyLabel {
    pub attribute: String,
    pub value: String,
    pub hash: u64,
}

fn texts<'a>(batch: &'a RecordBatch, name: &str) -> Option<impl Iterator<Item = Option<&'a str>>> {
    let column = batch.column_by_name(name)?.as_dictionary_opt::<Int32Type>()?;
    Some(column.downcast_dict::<StringArray>()?.into_iter())
}

/// Adds the labels to the column `attributes`, if that and `keys` were read. Other values of their keys
/// show as `{id}`, so that a query that finds nothing does not take the key for a dropped attribute.
pub fn labelled(batch: RecordBatch, labels: &[KeyLabel]) -> Result<RecordBatch, ArrowError> {
    let Some((attributes, keys)) = texts(&batch, "attributes").zip(texts(&batch, "keys")) else {
        return Ok(batch.clone());
    };
    let label = |(attributes, keys): (Option<&str>, Option<&str>)| {
        let correlation = Correlation { links: None, keys };
        let attributes = attributes.unwrap_or("{}");
        if correlation.is_empty() {
            return attributes.to_owned();
        }
        let mut all: Map<String, Value> = serde_json::from_str(attributes).unwrap_or_default();
        for (key, hash) in
            correlation.each_key().filter(|(key, _)| labels.iter().any(|it| it.attribute == *key))
        {
            let named = labels.iter().find(|it| it.attribute == key && it.hash == hash);
            all.insert(key.into(), named.map_or(mask::ID, |it| &it.value).into());
        }
        Value::Object(all).to_string()
    };
    let rows = Vec::from_iter(attributes.zip(keys).map(label));
    let mut columns = batch.columns().to_vec();
    columns[batch.schema().index_of("attributes")?] =
        Arc::new(DictionaryArray::<Int32Type>::from_iter(rows.iter().map(String::as_str)));
    RecordBatch::try_new(batch.schema(), columns)
}
