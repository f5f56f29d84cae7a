//! What tells one release of a model's workers from the next.

use gpublame_trace::{Labels, Name, ReplicaId};
use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Release {
    pub model_version: Option<Name>,
    service_version: Option<Name>,
    image_tag: Option<Name>,
    /// The ReplicaSet, which changes with every rollout of a Deployment.
    pods: Option<Name>,
}

/// A Deployment's pod is named `DEPLOYMENT-HASH-SUFFIX`. This gives the first two parts, which name its ReplicaSet.
fn replica_set(pod: &str) -> Option<&str> {
    let (set, suffix) = pod.rsplit_once('-')?;
    let (_, hash) = set.rsplit_once('-')?;
    (suffix.len() == 5
        && (6..=10).contains(&hash.len())
        && hash.contains(|c: char| c.is_ascii_digit()))
    .then_some(set)
}

/// The part of a pod's name that it shares with the other pods of its Deployment, StatefulSet or DaemonSet.
pub fn workload(pod: &str) -> &str {
    let own = replica_set(pod).unwrap_or(pod);
    own.rsplit_once('-').map_or(own, |(workload, _)| workload)
}

impl Release {
    pub fn of(site: &ReplicaId, resource: &Labels) -> Release {
        let stated =
            |keys: &[&str]| keys.iter().find_map(|&key| resource.get(key)).map(String::as_str);
        Release {
            model_version: site.version.clone(),
            service_version: stated(&["service.version"]).map(Name::from),
            image_tag: stated(&["container.image.tags", "container.image.tag"]).map(Name::from),
            pods: stated(&["k8s.replicaset.name"])
                .or_else(|| replica_set(site.pod.as_deref()?))
                .map(Name::from),
        }
    }

    /// The version that a resource states of its service, or else its image's tag.
    pub fn stated_by(resource: &Labels) -> Option<Name> {
        let Release { service_version, image_tag, .. } =
            Release::of(&ReplicaId::default(), resource);
        service_version.or(image_tag)
    }

    /// The versions that it states, joined by `/`: its model's, its service's and its image's tag.
    pub fn versions(&self) -> Option<String> {
        let stated = [&self.model_version, &self.service_version, &self.image_tag];
        let mut stated = Vec::from_iter(stated.into_iter().filter_map(|part| part.as_deref()));
        stated.dedup();
        (!stated.is_empty()).then(|| stated.join("/"))
    }

    /// Names this release and an earlier one by the first thing in which they differ.
    pub fn names_beside(&self, earlier: &Release) -> [String; 2] {
        let parts = |release: &Release| {
            let Release { model_version, service_version, image_tag, pods } = release.clone();
            [
                ("version", model_version),
                ("version", service_version),
                ("image", image_tag),
                ("ReplicaSet", pods),
            ]
        };
        let differing = parts(self).into_iter().zip(parts(earlier)).find(|(new, old)| new != old);
        let name = |(kind, value): (&str, Option<Name>)| {
            value.map_or(format!("the unnamed {kind}"), |value| format!("{kind} {value}"))
        };
        differing.map(|(new, old)| [name(new), name(old)]).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn release(pod: &str, version: &str) -> Release {
        Release::of(
            &ReplicaId { pod: Some(pod.into()), ..Default::default() },
            &[("service.version".into(), version.into())].into(),
        )
    }

    #[test]
    fn a_release_is_named_by_its_version_or_else_by_its_pods() {
        let old = release("reader-6c4f8b9d7-x2k4p", "3.1");
        assert_eq!(release("reader-6c4f8b9d7-m9q7z", "3.1"), old);
        assert_eq!(
            release("reader-75d9c6f44-b8w2n", "3.2").names_beside(&old),
            ["version 3.2", "version 3.1"]
        );
        assert_eq!(
            release("reader-75d9c6f44-b8w2n", "3.1").names_beside(&old),
            ["ReplicaSet reader-75d9c6f44", "ReplicaSet reader-6c4f8b9d7"]
        );
        assert_eq!(release("reader-worker-x2k4p", "3.1"), release("reader-worker-0", "3.1"));
    }

    #[test]
    fn pods_of_every_kind_of_workload_have_its_name() {
        assert_eq!(
            ["face-match-6c4f8b9d7-x2k4p", "face-match-2", "face-match-x2k4p"].map(workload),
            ["face-match"; 3]
        );
    }
}
