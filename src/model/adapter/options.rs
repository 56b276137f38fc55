//! What adapter_config.json says.

use regex::bytes::{Regex, RegexBuilder};
use serde_json::{Map, Value};

use crate::{
    checkpoint::Config,
    error::{Error, Result},
};

pub struct Options {
    pub config: Config,
    rank: u32,
    alpha: f32,
    /// Of each, the first that matches a module counts.
    rank_patterns: Vec<(Regex, f32)>,
    alpha_patterns: Vec<(Regex, f32)>,
    is_rank_stabilized: bool,
    target_parameters: Vec<String>,
}

impl Options {
    pub fn read(config: Config) -> Result<Self> {
        Self::parse(config).map_err(|error| match error {
            Error::Unsupported(message) => {
                let problem = message.rsplit_once("; ").map_or(&*message, |(problem, _)| problem);
                Error::Unsupported(format!(
                    "{problem}; merge the adapter with PEFT, or run it in transformers"
                ))
            }
            other => other,
        })
    }

    fn parse(config: Config) -> Result<Self> {
        config.only("peft_type", &["LORA".into()])?;
        config.only("task_type", &["CAUSAL_LM".into()])?;
        // The others change the base model's weights, unless the adapter was converted.
        config.only(
            "init_lora_weights",
            &[true.into(), false.into(), "gaussian".into(), "eva".into(), "orthogonal".into()],
        )?;
        for switch in ["fan_in_fan_out", "lora_bias", "use_qalora", "ensure_weight_tying", "use_bdlora"] {
            config.only(switch, &[false.into()])?;
        }
        for option in [
            "layer_replication",
            "alora_invocation_tokens",
            "trainable_token_indices",
            "arrow_config",
            "kasa_config",
            "monteclora_config",
            "velora_config",
        ] {
            config.only(option, &[])?;
        }
        Ok(Self {
            rank: config.size_or("r", 8)?,
            alpha: config.get("lora_alpha")?.unwrap_or(8.0),
            rank_patterns: patterns(&config, "rank_pattern")?,
            alpha_patterns: patterns(&config, "alpha_pattern")?,
            is_rank_stabilized: config.flag("use_rslora", false)?,
            target_parameters: config.get("target_parameters")?.unwrap_or_default(),
            config,
        })
    }

    /// Whether it is adapted by itself, and not as part of its module.
    pub fn targets(&self, parameter: &str) -> bool {
        let is_named = |target: &String| {
            parameter.strip_suffix(target).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        };
        self.target_parameters.iter().any(is_named)
    }

    /// A module's rank, and what its product is multiplied by.
    pub fn rank_and_scale(&self, module: &str) -> (u32, f32) {
        let matched = |patterns: &[(Regex, f32)]| {
            patterns.iter().find(|pattern| pattern.0.is_match(module.as_bytes())).map(|pattern| pattern.1)
        };
        let rank = matched(&self.rank_patterns).unwrap_or(self.rank as f32);
        let alpha = matched(&self.alpha_patterns).unwrap_or(self.alpha);
        (rank as u32, alpha / if self.is_rank_stabilized { rank.sqrt() } else { rank })
    }
}

/// Each matches whole trailing parts of a module's name.
fn patterns(config: &Config, field: &str) -> Result<Vec<(Regex, f32)>> {
    let listed: Map<String, Value> = config.get(field)?.unwrap_or_default();
    let values = config.with_fields(listed.clone());
    let compile = |pattern: &String| {
        let regex = RegexBuilder::new(&format!(r"^(.*\.)?({pattern})$")).unicode(false).build();
        let regex = regex.map_err(|_| {
            config.unsupported(format!("`{field}` has the pattern {pattern:?}, which Sluice cannot read"))
        })?;
        Ok((regex, values.require(pattern)?))
    };
    listed.keys().map(compile).collect()
}
