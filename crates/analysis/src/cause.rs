//! The nine causes that programs may match on without a wildcard.

use serde::{Deserialize, Serialize};

use crate::RootCause;

macro_rules! causes {
    ($($name:ident),*) => {
        /// Why a stage was slow. It never gains a variant, so a [`RootCause`] that it lacks is `Unknown` here.
        #[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        #[allow(missing_docs)]
        pub enum Cause { $($name,)* #[default] Unknown }

        impl From<RootCause> for Cause {
            fn from(cause: RootCause) -> Cause {
                match cause { $(RootCause::$name => Cause::$name,)* _ => Cause::Unknown }
            }
        }

        impl From<Cause> for RootCause {
            fn from(cause: Cause) -> RootCause {
                match cause { $(Cause::$name => RootCause::$name,)* Cause::Unknown => RootCause::Unknown }
            }
        }
    };
}

causes!(
    ThermalThrottle,
    PowerCap,
    VramPressure,
    NoisyNeighbour,
    Saturation,
    SlowerVersion,
    ColdStart,
    NotGpu
);

impl Cause {
    /// The name that scripts see.
    pub fn name(self) -> &'static str {
        RootCause::from(self).name()
    }

    /// The name that people see.
    pub fn title(self) -> &'static str {
        RootCause::from(self).title()
    }

    /// Whether a breach with this cause may name one GPU. The others are a whole model's or a service's.
    pub fn is_of_a_gpu(self) -> bool {
        !matches!(self, Cause::Saturation | Cause::SlowerVersion | Cause::NotGpu)
    }
}
