//! What the manifest can put into a generated Triton config. Templates see these fields by name.

use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};

use super::values::{Count, List, Number, OneOf, Switch, list};

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct InstanceGroup {
    /// Instances on each GPU [default: 1]
    pub count: Option<Count>,
    /// TensorRT's backend runs `gpu` instances only [default: Triton's choice]
    #[serde(serialize_with = "kind")]
    pub kind: Option<OneOf<InstanceKind>>,
    /// [default: every GPU]
    #[serde(deserialize_with = "list")]
    #[schemars(with = "List<Number>")]
    pub gpus: Vec<Number>,
    /// The optimization profiles that these instances use [default: all]
    #[serde(deserialize_with = "list")]
    #[schemars(with = "List<Number>")]
    pub profiles: Vec<Number>,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum InstanceKind {
    #[value(alias = "KIND_GPU")]
    Gpu,
    #[value(alias = "KIND_CPU")]
    Cpu,
}

fn kind<S: Serializer>(kind: &Option<OneOf<InstanceKind>>, serializer: S) -> Result<S::Ok, S::Error> {
    kind.map(|kind| if kind.0 == InstanceKind::Cpu { "KIND_CPU" } else { "KIND_GPU" }).serialize(serializer)
}

/// A block that `true` turns on with its defaults and `false` leaves out.
macro_rules! block {
    ($(#[$doc:meta])* $name:ident { $($fields:tt)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
        #[serde(default, deny_unknown_fields)]
        pub struct $name {
            #[serde(skip)]
            pub off: bool,
            $($fields)*
        }

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                Ok(Self { off: !text.parse::<Switch>()?.0, ..Self::default() })
            }
        }
    };
}

block!(DynamicBatching {
    #[serde(deserialize_with = "list")]
    #[schemars(with = "List<Count>")]
    pub preferred_batch_size: Vec<Count>,
    pub max_queue_delay_microseconds: Option<Number>,
    pub preserve_ordering: Switch,
});

block!(CudaGraphs {
    /// Capture these batches at the tuned shapes [default: Triton's choice]
    #[serde(deserialize_with = "list")]
    #[schemars(with = "List<Count>")]
    pub batch_sizes: Vec<Count>,
});

block!(Warmup {
    /// One request for each, at the tuned shapes [default: the tuned batch]
    #[serde(deserialize_with = "list")]
    #[schemars(with = "List<Count>")]
    pub batch_sizes: Vec<Count>,
    /// How often each request runs [default: 1]
    pub count: Option<Count>,
    /// Random data in place of zeros, which token ids do not survive
    pub random_data: Switch,
});
