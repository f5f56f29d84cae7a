//! Identifies the process, or replica, in which a span ran.

use gpublame_telemetry::Kind;
use gpublame_telemetry::conventions::Attribute;
use serde::{Deserialize, Serialize};

use crate::interner::AttributeValues;
use crate::{Interner, Name, SpanRow, Symbol};

/// A span's name in its service.
#[allow(missing_docs)]
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Operation {
    pub service: Name,
    pub name: Name,
}

/// The process in which a span ran and, for a model call, the model and the endpoint.
#[derive(Debug, Default, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct ReplicaId {
    pub service: Name,
    pub pod: Option<Name>,
    pub host: Option<Name>,
    /// What tells processes on one host apart: their instance id, pid and address, as far as needed.
    pub instance: Option<Name>,
    pub gpu_uuid: Option<Name>,
    pub gpu_index: Option<u32>,
    pub mapped_gpu: Option<Name>,
    pub model: Option<Name>,
    pub version: Option<Name>,
    /// The name of the call's span.
    pub entry: Option<Name>,
}

/// The first group of a UUID, which tells a fleet's processes apart.
fn shortened(id: &str) -> Option<&str> {
    (id.len() == 36 && id.find('-') == Some(8)).then(|| &id[..8])
}

/// A name that [`ReplicaId::replica`] gave, for people. One that ends in a UUID reads as [`ReplicaId::process`] does.
pub fn replica_in_words(service: &str, replica: &str) -> String {
    let (host, id) =
        replica.rsplit_once('/').map_or((None, replica), |(host, id)| (Some(host), id));
    let on = host.map(|host| format!(" on {host}")).unwrap_or_default();
    shortened(id).map_or(replica.into(), |id| format!("{service} {id}{on}"))
}

impl ReplicaId {
    /// What people call this process.
    pub fn process(&self) -> String {
        let who = match &self.instance {
            Some(id) => format!("{} {}", self.service, shortened(id).unwrap_or(id)),
            None => self.service.to_string(),
        };
        match (&self.pod, &self.host, self.gpu_index) {
            (Some(pod), ..) => pod.to_string(),
            (None, Some(host), Some(index)) => format!("{} on {host}/{index}", self.service),
            (None, Some(host), None) => format!("{who} on {host}"),
            (None, None, _) => who,
        }
    }

    /// The replica's name: its pod; else its host, with what tells it from others there; else its
    /// instance id or address; else its service.
    pub fn replica(&self) -> String {
        let index = self.gpu_index.map(|index| index.to_string());
        match (&self.pod, &self.host, self.instance.as_deref().or(index.as_deref())) {
            (Some(pod), ..) => pod.to_string(),
            (None, Some(host), Some(instance)) => format!("{host}/{instance}"),
            (None, Some(host), None) => host.to_string(),
            (None, None, _) => self.instance.as_ref().unwrap_or(&self.service).to_string(),
        }
    }

    /// The identity without model and endpoint, which is the same for all calls of one process.
    pub fn without_call(&self) -> ReplicaId {
        ReplicaId { model: None, version: None, entry: None, ..self.clone() }
    }

    /// Whether it is surely one machine. A service's name, or its DNS name, may stand for many.
    pub fn is_one_machine(&self) -> bool {
        let is_dns_name = |id: &str| {
            id.contains(':') && !id.contains('@') && id.parse::<std::net::SocketAddr>().is_err()
        };
        self.pod.is_some() || self.instance.as_deref().is_some_and(|id| !is_dns_name(id))
    }
}

/// A [`ReplicaId`] as symbols of an [`Interner`], which is cheap to build and to hash.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ReplicaKey {
    pub(crate) service: Symbol,
    pub(crate) pod: Option<Symbol>,
    pub(crate) host: Option<Symbol>,
    pub(crate) instance: Option<Symbol>,
    pub(crate) pid: Option<Symbol>,
    pub(crate) address: Option<Symbol>,
    pub(crate) gpu_uuid: Option<Symbol>,
    pub(crate) gpu_index: Option<u32>,
    pub(crate) mapped_gpu: Option<Symbol>,
    pub(crate) model: Option<Symbol>,
    pub(crate) version: Option<Symbol>,
    pub(crate) entry: Option<Symbol>,
}

impl ReplicaKey {
    /// Where a span ran, by its own attributes and its resource.
    pub fn of(row: &SpanRow, interner: &Interner) -> ReplicaKey {
        let values = interner.first_stated([row.attributes].into_iter(), row.resource);
        ReplicaKey::within(row, &values, [row].into_iter(), interner)
    }

    /// `lineage` is the span and its ancestors in the same process.
    pub(crate) fn within<'a>(
        row: &SpanRow,
        values: &AttributeValues,
        lineage: impl Iterator<Item = &'a SpanRow> + Clone,
        interner: &Interner,
    ) -> ReplicaKey {
        let (attribute, resource) =
            (|attribute| values[attribute as usize], interner.set_states(row.resource));
        let stated = |row: &SpanRow| interner.set_states(row.attributes);
        let replica = lineage
            .clone()
            .filter(|row| interner.is_of_a_replica(row))
            .find_map(|row| stated(row).instance);
        // A process may listen on several addresses, so one counts only where nothing else tells replicas apart.
        let is_known =
            resource.has_unique_instance || replica.or(attribute(Attribute::Pod)).is_some();
        ReplicaKey {
            service: row.service,
            pod: attribute(Attribute::Pod),
            host: attribute(Attribute::Host),
            instance: replica.or(resource.instance),
            pid: resource.pid.filter(|_| replica.is_none()),
            address: lineage
                .filter(|row| !is_known && row.kind == Kind::Server)
                .find_map(|row| stated(row).address),
            gpu_uuid: attribute(Attribute::GpuUuid),
            gpu_index: attribute(Attribute::GpuIndex).and_then(|index| interner.number(index)),
            mapped_gpu: interner.mapped_gpu(row),
            ..ReplicaKey::default()
        }
    }

    /// Resolves the symbols to text.
    pub fn site(&self, interner: &Interner) -> ReplicaId {
        let name = |symbol: Option<Symbol>| symbol.map(|symbol| interner.name(symbol).clone());
        let joined = |first: Option<Name>, sign: char, second: Option<Name>| match (first, second) {
            (Some(first), Some(second)) => Some(format!("{first}{sign}{second}").into()),
            (first, second) => first.or(second),
        };
        ReplicaId {
            service: interner.name(self.service).clone(),
            pod: name(self.pod),
            host: name(self.host),
            instance: joined(
                joined(name(self.instance), '/', name(self.pid)),
                '@',
                name(self.address),
            ),
            gpu_uuid: name(self.gpu_uuid),
            gpu_index: self.gpu_index,
            mapped_gpu: name(self.mapped_gpu),
            model: name(self.model),
            version: name(self.version),
            entry: name(self.entry),
        }
    }
}
