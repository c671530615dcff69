//! Named sets of shapes, stated in the user's units.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::values::{Named, Text};
use super::yaml;
use crate::error::{Result, bail, error};
use crate::profile::{Axes, AxisSpec, Layer, Range};
use crate::text;

const BUILT_IN: &str = include_str!("../../templates/presets.yaml");

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Preset {
    /// Another preset to start from
    pub extends: Option<String>,
    /// The parameters, each with its default size or range
    pub params: BTreeMap<String, Text<Range>>,
    /// Like a model's `dims`, with `{expressions}` over the parameters
    pub dims: BTreeMap<String, Text<String>>,
    /// Like a model's `shapes`, with `{expressions}` over the parameters
    pub shapes: BTreeMap<String, Text<String>>,
}

/// The preset called `name`, among the user's and then ours, with all that it extends folded in.
pub fn find(name: &str, own: &[Named<Preset>]) -> Result<Preset> {
    let built_in: BTreeMap<String, Preset> =
        yaml::parse(BUILT_IN.as_bytes(), &|_| None).map_err(|problem| error!(Other, "{problem}"))?;
    let all = || own.iter().map(|Named(name, preset)| (name, preset)).chain(&built_in);
    let (mut folded, mut next, mut seen) = (Preset::default(), Some(name.to_owned()), Vec::new());
    while let Some(name) = next {
        // A user's preset may extend the built-in one of its own name.
        let Some((index, (_, preset))) =
            all().enumerate().find(|(index, (known, _))| **known == name && !seen.contains(index))
        else {
            if all().any(|(known, _)| *known == name) {
                bail!(Invalid, "the preset {name} extends itself; remove one `extends`");
            }
            bail!(
                Invalid,
                "there is no preset {name}; choose from {}",
                text::join(all().map(|(name, _)| name), ", ")
            );
        };
        seen.push(index);
        let base = preset.clone();
        folded.params = base.params.into_iter().chain(folded.params).collect();
        folded.dims = base.dims.into_iter().chain(folded.dims).collect();
        folded.shapes = base.shapes.into_iter().chain(folded.shapes).collect();
        next = base.extends;
    }
    Ok(folded)
}

impl Preset {
    pub fn takes(&self, param: &str) -> bool {
        self.params.contains_key(param)
    }

    /// `given` holds parameters, later ones overriding earlier ones.
    pub fn expand<'a>(&self, given: impl Iterator<Item = &'a Named<Text<Range>>>) -> Result<Layer> {
        let mut params: BTreeMap<&str, Range> =
            self.params.iter().map(|(name, range)| (name.as_str(), range.0)).collect();
        for Named(name, range) in given {
            match params.get_mut(name.as_str()) {
                Some(value) => *value = range.0,
                None => bail!(
                    Invalid,
                    "it has no parameter {name}; it takes {}",
                    text::join(self.params.keys(), ", ")
                ),
            }
        }
        let axis = |text: &str| axis(text, &params).map_err(|problem| error!(Invalid, "{problem}"));
        let mut layer = Layer { shared: true, ..Layer::default() };
        for (name, text) in &self.dims {
            layer.dims.push((name.clone(), axis(&text.0)?));
        }
        for (name, text) in &self.shapes {
            layer.shapes.push((name.clone(), Axes(text.0.split(',').map(axis).collect::<Result<_>>()?)));
        }
        Ok(layer)
    }
}

fn axis(text: &str, params: &BTreeMap<&str, Range>) -> Result<AxisSpec, String> {
    let Some(source) = text.trim().strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) else {
        return text.parse();
    };
    let mut environment = minijinja::Environment::empty();
    environment.set_undefined_behavior(minijinja::UndefinedBehavior::Strict);
    let expression = environment.compile_expression(source).map_err(|error| format!("{text}: {error}"))?;
    let at = |corner: usize| {
        let values: BTreeMap<&str, u64> =
            params.iter().map(|(&name, &range)| (name, <[u64; 3]>::from(range)[corner])).collect();
        let result =
            expression.eval(minijinja::value::Serde(&values)).map_err(|error| format!("{text}: {error}"))?;
        let whole = result.as_i64().filter(|_| result.is_number()).and_then(|size| u64::try_from(size).ok());
        whole.filter(|&size| size > 0).ok_or_else(|| {
            let used = values
                .iter()
                .filter(|(name, _)| source.contains(**name))
                .map(|(name, value)| format!("{name}={value}"));
            format!(
                "{source} is {result} for {}, and not a whole size; change that parameter",
                text::join(used, ", ")
            )
        })
    };
    Range::new(at(0)?, at(1)?, at(2)?).map(AxisSpec::Sized)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shapes(name: &str, given: &[&str]) -> Result<String> {
        let given: Vec<Named<Text<Range>>> = given.iter().map(|text| text.parse().unwrap()).collect();
        let layer = find(name, &[])?.expand(given.iter())?;
        Ok(text::join(layer.shapes.iter().map(|(name, axes)| format!("{name}={axes}")), " "))
    }

    #[test]
    fn pixels_and_tokens_become_latents_and_positions() {
        assert_eq!(
            shapes("sd15-unet-static", &[]).unwrap(),
            "encoder_hidden_states=2N,77,768 sample=2N,4,64,64"
        );
        assert_eq!(
            shapes("sd21-unet", &["tokens=20:76:225", "width=512"]).unwrap(),
            "encoder_hidden_states=2N,77:154:231,1024 sample=2N,4,64:96:128,64"
        );
        assert_eq!(
            shapes("sdxl-unet-static", &[]).unwrap(),
            "encoder_hidden_states=2N,77,2048 sample=2N,4,128,128 text_embeds=2N,1280 time_ids=2N,6"
        );
    }

    #[test]
    fn pixels_that_make_no_whole_latent_are_refused() {
        assert!(shapes("sd15-unet", &["height=500"]).unwrap_err().message.contains("62.5 for height=500"));
    }

    #[test]
    fn every_built_in_preset_expands() {
        let all: BTreeMap<String, Preset> = yaml::parse(BUILT_IN.as_bytes(), &|_| None).unwrap();
        assert_eq!(all.keys().filter(|name| shapes(name, &[]).is_ok()).count(), 10);
    }
}
