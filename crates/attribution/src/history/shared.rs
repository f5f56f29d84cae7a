//! The names in profiles, which are the same hour after hour, and so are held once.

use std::hash::Hash;
use std::sync::{Arc, Mutex, PoisonError};

use rustc_hash::FxHashSet;

use super::profile::{GpuKey, Profile, ReplicaKey, SpanKey};

/// The keys of the profiles so far.
#[derive(Default)]
pub struct SharedKeys(Mutex<Keys>);

#[derive(Default)]
struct Keys {
    replicas: FxHashSet<Arc<ReplicaKey>>,
    gpus: FxHashSet<Arc<GpuKey>>,
    spans: FxHashSet<Arc<SpanKey>>,
}

fn share<T: Eq + Hash>(known: &mut FxHashSet<Arc<T>>, key: &mut Arc<T>) {
    match known.get(key) {
        Some(same) => *key = same.clone(),
        None => drop(known.insert(key.clone())),
    }
}

impl SharedKeys {
    /// Gives a profile the keys that earlier ones had too, in place of its own copies.
    pub fn share(&self, mut profile: Profile) -> Profile {
        let keys = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        for replica in &mut profile.replicas {
            share(&mut keys.replicas, &mut replica.key);
            for gpu in replica.stretches.iter_mut().flat_map(|stretch| &mut stretch.gpus) {
                share(&mut keys.gpus, &mut gpu.key);
            }
        }
        profile.spans.iter_mut().for_each(|span| share(&mut keys.spans, &mut span.key));
        profile
    }
}
