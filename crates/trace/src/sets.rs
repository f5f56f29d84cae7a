//! What one set of attributes states, worked out once for all the spans that have it.

use gpublame_telemetry::conventions::{Attribute, GENERATIVE_MODEL, Mapping, canonical_uuid};
use gpublame_telemetry::frameworks::{self, Sign};

use crate::interner::AttributeValues;
use crate::{Labels, Symbol};

/// An instance id of this length is taken to be unique, as a UUID is. A shorter one, such as a
/// worker's index, may be shared by the replicas of several servers.
const UNIQUE_ID_LENGTH: usize = 16;
/// The endings of host names that only a private network resolves.
const PRIVATE_ENDINGS: [&str; 8] =
    ["local", "localhost", "localdomain", "internal", "svc", "lan", "consul", "corp"];

/// The attributes of a set that bear on a trace's calls and stages, and so on its shape.
#[derive(Debug, Default, Clone, PartialEq, Eq, Hash)]
pub(crate) struct ShapeAttributes {
    pub model: Option<Symbol>,
    pub stage: Option<Symbol>,
    /// For each framework: whether the set has its sign, and the model that its keys name.
    pub frameworks: [(bool, Option<Symbol>); frameworks::ALL.len()],
    pub task: Option<Symbol>,
    /// It comes from an instrumentation of HTTP, RPC or messaging, which names spans after the protocol.
    pub is_protocol: bool,
    pub is_database: bool,
    /// Its caller is known to send health checks.
    pub is_probe: bool,
    /// The request was answered with 202 Accepted.
    pub is_accepted: bool,
    /// The method of an HTTP request, with its route if no instrumentation has put that in the span's name.
    pub request: Option<Symbol>,
    /// Its server is on the public internet.
    pub is_external: bool,
    /// It names a generative model, and no server of ours.
    pub may_be_hosted: bool,
}

/// What the status of an answer says, beside the span's own.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Answer {
    /// The server had no room for the request.
    Refused,
    /// The request was wrong, or asked for what does not exist.
    Mistaken,
    Other,
}

impl Answer {
    fn of(http_status: Option<&str>, grpc_status: Option<&str>) -> Answer {
        match (http_status, grpc_status) {
            (Some("429"), _) | (_, Some("8" | "RESOURCE_EXHAUSTED")) => Answer::Refused,
            // These two say that somebody stopped waiting.
            (Some("408" | "499"), _) => Answer::Other,
            (Some(status), _) if status.starts_with('4') => Answer::Mistaken,
            (_, Some("3" | "INVALID_ARGUMENT" | "5" | "NOT_FOUND")) => Answer::Mistaken,
            _ => Answer::Other,
        }
    }
}

/// Whether an address is a public name that is served on the port of HTTPS.
fn is_public(host: &str, port: Option<&str>) -> bool {
    let ending = host.trim_end_matches('.').rsplit_once('.').map(|(_, ending)| ending);
    let is_public = |ending: &str| {
        ending.bytes().all(|byte| byte.is_ascii_alphabetic()) && !PRIVATE_ENDINGS.contains(&ending)
    };
    ending.is_some_and(is_public) && port.is_none_or(|port| port == "443")
}

#[derive(Debug)]
pub(crate) struct Stated {
    pub answer: Answer,
    pub values: AttributeValues,
    pub shape: ShapeAttributes,
    /// A framework's own name for the replica, or else the resource's instance id.
    pub instance: Option<Symbol>,
    pub has_unique_instance: bool,
    pub pid: Option<Symbol>,
    /// `host:port` of the server that a client span calls, or of a server span's own.
    pub address: Option<Symbol>,
    pub route: Option<Symbol>,
    /// `POST host:port/route`, or a database's kind and address.
    pub peer: Option<Symbol>,
}

impl Stated {
    pub fn of(
        labels: &Labels,
        mapping: &Mapping,
        mut symbol: impl FnMut(&str) -> Symbol,
    ) -> Stated {
        let get = |keys: &[&str]| {
            keys.iter()
                .find_map(|key| labels.get(*key).filter(|value| !value.is_empty()))
                .map(String::as_str)
        };
        let values = Attribute::ALL.map(|attribute| {
            let value = mapping.find(attribute, labels)?;
            Some(if attribute == Attribute::GpuUuid {
                symbol(&canonical_uuid(value))
            } else {
                symbol(value)
            })
        });
        let of_any = |key: fn(&frameworks::Framework) -> Option<&'static str>| {
            frameworks::ALL.iter().find_map(|framework| get(&[key(framework)?]))
        };
        let (task, replica) =
            (of_any(|framework| framework.task), of_any(|framework| framework.replica));
        let instance = replica.or(get(&["service.instance.id"]));
        let (method, database) =
            (get(&["http.request.method", "http.method"]), get(&["db.system.name", "db.system"]));
        let address = get(&["server.address"]).map(|host| match get(&["server.port"]) {
            Some(port) => format!("{host}:{port}"),
            None => host.to_owned(),
        });
        let route = get(&["url.template"]);
        let place =
            format!("{}{}", address.as_deref().unwrap_or_default(), route.unwrap_or_default());
        let peer = match database.or(method) {
            Some(what) if database.is_some() || !place.is_empty() => {
                Some(format!("{what} {place}"))
            }
            _ => Some(place).filter(|_| address.is_some()),
        };
        let status = get(&["http.response.status_code", "http.status_code"]);
        let is_external =
            get(&["server.address"]).is_some_and(|host| is_public(host, get(&["server.port"])));
        let names_a_generative_model = get(&[GENERATIVE_MODEL])
            .is_some_and(|model| mapping.find(Attribute::Model, labels) == Some(model));
        let names_a_provider = address.is_none() && get(&frameworks::PROVIDER_KEYS).is_some();
        let request = method.map(|method| format!("{method} {}", route.unwrap_or_default()));
        let shape = ShapeAttributes {
            request: request.map(|request| symbol(request.trim_end())),
            is_external,
            may_be_hosted: names_a_generative_model && (is_external || names_a_provider),
            model: values[Attribute::Model as usize],
            stage: values[Attribute::Stage as usize],
            frameworks: std::array::from_fn(|at| {
                let framework = &frameworks::ALL[at];
                let has_sign = match framework.sign {
                    Sign::Attribute(key) => labels.contains_key(key),
                    Sign::Resource(passes) => passes(labels),
                    _ => false,
                };
                (has_sign, get(framework.model).map(&mut symbol))
            }),
            task: task.map(&mut symbol),
            is_protocol: task
                .or(get(&["rpc.system.name", "rpc.system", "messaging.system"]))
                .is_some(),
            is_database: database.is_some(),
            is_probe: get(&["user_agent.name"])
                .is_some_and(|agent| frameworks::PROBERS.contains(&agent)),
            is_accepted: status == Some("202"),
        };
        Stated {
            answer: Answer::of(status, get(&["rpc.grpc.status_code", "rpc.response.status_code"])),
            values,
            shape,
            instance: instance.map(&mut symbol),
            has_unique_instance: replica.is_some()
                || instance.is_some_and(|id| id.len() >= UNIQUE_ID_LENGTH),
            pid: get(&["process.pid"]).map(&mut symbol),
            address: address.as_deref().map(&mut symbol),
            route: route.map(&mut symbol),
            peer: peer.map(|peer| symbol(peer.trim_end())),
        }
    }

    /// Whether the set has any attribute that says where a call ran.
    pub fn locates_call(&self) -> bool {
        self.values.iter().any(Option::is_some) || self.instance.or(self.address).is_some()
    }
}
