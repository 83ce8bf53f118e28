//! The one reader of rotary position embedding (RoPE) settings.
//!
//! transformers 4 writes `rope_theta` at the top level and the scaling in `rope_scaling`. transformers 5 writes both
//! in `rope_parameters`, and reads either form: `rope_scaling` replaces `rope_parameters`, and a key in the section
//! wins over the same key at the top level. This module does the same.
//!
//! Two types, `dynamic` and `longrope`, change their frequencies once a sequence passes a certain length. Cached keys
//! would then be stale, so the context ends at that length.

use std::f64::consts::TAU;

use serde::Deserialize;

use crate::Result;
use crate::config::{Config, LARGEST_SIZE, Positive, Size};
use crate::kernels::{Rope, TemperatureTuning};

const DEFAULT_THETA: f64 = 10_000.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum RopeType {
    Default,
    Linear,
    Dynamic,
    Llama3,
    #[serde(alias = "deepseek_yarn")]
    Yarn,
    Longrope,
    Proportional,
}

/// The keys that may stand at the top level of config.json.
#[derive(Debug, Deserialize)]
struct TopLevel {
    rope_theta: Option<Positive>,
    partial_rotary_factor: Option<f64>,
    max_position_embeddings: Option<Size>,
    /// Unlike the others, this key wins over the section's.
    original_max_position_embeddings: Option<Positive>,
}

/// The keys of `rope_parameters` or `rope_scaling`.
#[derive(Debug, Default, Deserialize)]
struct RopeParameters {
    rope_type: Option<RopeType>,
    rope_theta: Option<Positive>,
    partial_rotary_factor: Option<f64>,
    factor: Option<Positive>,
    original_max_position_embeddings: Option<Positive>,
    attention_factor: Option<Positive>,
    // These keys belong to `llama3`.
    low_freq_factor: Option<Positive>,
    high_freq_factor: Option<Positive>,
    // These keys belong to `yarn`. transformers takes a 0 in any of the numbers for an absent key.
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    truncate: Option<bool>,
    // This key belongs to `longrope`.
    short_factor: Option<Vec<Positive>>,
}

/// A model's RoPE settings, from wherever its config writes them.
#[derive(Debug)]
pub struct RopeConfig {
    /// These two are kept so that errors can name a key where it is written.
    top_level: Config,
    section: Config,
    parameters: RopeParameters,
    rope_type: RopeType,
    theta: f64,
    partial_rotary_factor: f64,
    max_position_embeddings: f64,
    /// The context length that the model was trained with before any scaling.
    original_context: f64,
}

impl RopeConfig {
    /// Reads the settings of a model whose layers all have the same.
    pub fn read(config: &Config) -> Result<Self> {
        let parameters = config.section("rope_parameters")?;
        let Some(scaling) = config.section("rope_scaling")?.filter(|it| it.entries().next().is_some()) else {
            return Self::from_section(config, parameters);
        };
        let rope = Self::from_section(config, Some(scaling))?;
        // transformers would drop this theta without a word, which cannot be what the file's author meant.
        if let Some(parameters) = parameters
            && let Some(theta) = parameters.get::<f64>("rope_theta")?
            && theta != rope.theta
        {
            let problem = format!("replaces `rope_parameters` but lacks its `rope_theta` of {theta}; merge the two");
            return Err(config.refuse("rope_scaling", problem));
        }
        Ok(rope)
    }

    /// Reads the settings in `section`, with the top level of `config` for the keys that it lacks.
    pub fn from_section(config: &Config, mut section: Option<Config>) -> Result<Self> {
        let top: TopLevel = config.read()?;
        let mut parameters = RopeParameters::default();
        if let Some(section) = &mut section {
            if let Some((key, _)) = section.entries().find(|(_, value)| value.is_object()) {
                return Err(section.refuse(key, "sets RoPE for one type of layer, which this family does not do"));
            }
            if section.get::<String>("rope_type")?.is_none() {
                *section = section.with_aliases(&[&["rope_type", "type"]])?;
            }
            parameters = section.read()?;
            if parameters.rope_type.is_none() && parameters.factor.is_some_and(|factor| factor.get() != 1.0) {
                return Err(section.refuse("factor", "is given without a `rope_type` that says how to scale"));
            }
        }
        let max_position_embeddings = f64::from(top.max_position_embeddings.map_or(LARGEST_SIZE, Size::get));
        let original_context = top.original_max_position_embeddings.or(parameters.original_max_position_embeddings);
        Ok(Self {
            top_level: config.clone(),
            section: section.unwrap_or_else(|| config.clone()),
            rope_type: parameters.rope_type.unwrap_or(RopeType::Default),
            theta: parameters.rope_theta.or(top.rope_theta).map_or(DEFAULT_THETA, Positive::get),
            partial_rotary_factor: parameters.partial_rotary_factor.or(top.partial_rotary_factor).unwrap_or(1.0),
            max_position_embeddings,
            original_context: original_context.map_or(max_position_embeddings, Positive::get),
            parameters,
        })
    }

    /// Refuses any scaling, in a family whose own code has none.
    pub fn unscaled(self) -> Result<Self> {
        if self.rope_type != RopeType::Default {
            return Err(self.section.refuse("rope_type", "must be \"default\": this family has no RoPE scaling"));
        }
        if self.parameters.factor.is_some_and(|factor| factor.get() != 1.0) {
            return Err(self.section.refuse("factor", "must be 1: this family has no RoPE scaling"));
        }
        Ok(self)
    }

    /// Returns the RoPE of a family that always rotates the whole head. Such a model ignores `partial_rotary_factor`
    /// in transformers unless its RoPE is scaled, and fails then.
    pub fn whole_head(&self, head_dim: u32) -> Result<Rope> {
        let is_scaled = !matches!(self.rope_type, RopeType::Default | RopeType::Proportional);
        if is_scaled && self.partial_rotary_factor != 1.0 {
            return Err(self.refuse_partial("must be 1 in this family"));
        }
        self.rotating(head_dim)
    }

    /// Returns the RoPE of a family that rotates the first `partial_rotary_factor` of a head's channels.
    pub fn partial_head(&self, head_dim: u32) -> Result<Rope> {
        if self.rope_type == RopeType::Proportional {
            return self.rotating(head_dim);
        }
        let rotary_dim = (f64::from(head_dim) * self.partial_rotary_factor) as u32;
        if !(0.0..=1.0).contains(&self.partial_rotary_factor) || !rotary_dim.is_multiple_of(2) {
            return Err(self.refuse_partial("must be from 0 to 1, and rotate an even number of channels"));
        }
        self.rotating(rotary_dim)
    }

    /// Returns the RoPE that rotates `rotary_dim` channels.
    pub fn rotating(&self, rotary_dim: u32) -> Result<Rope> {
        let exponent = |pair: u32| -2.0 * f64::from(pair) / f64::from(rotary_dim);
        let mut frequencies: Vec<f64> = (0..rotary_dim / 2).map(|pair| self.theta.powf(exponent(pair))).collect();
        let mut attention_factor = 1.0;
        match self.rope_type {
            RopeType::Default | RopeType::Dynamic => {}
            RopeType::Linear => {
                let factor = self.required("factor", self.parameters.factor)?;
                frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
            }
            RopeType::Proportional => self.scale_proportional(&mut frequencies),
            RopeType::Llama3 => self.scale_llama3(&mut frequencies)?,
            RopeType::Yarn => attention_factor = self.scale_yarn(&mut frequencies)?,
            RopeType::Longrope => attention_factor = self.scale_longrope(&mut frequencies)?,
        }
        if !(1e-3..=1e3).contains(&attention_factor) {
            return Err(self.section.refuse("attention_factor", "must be from 0.001 to 1000"));
        }
        // Only DeepSeek-V3's attention applies this gain.
        let softmax_gain = match self.non_zero("mscale_all_dim", self.parameters.mscale_all_dim, 100.0)? {
            Some(mscale_all_dim) if self.rope_type != RopeType::Default => self.yarn_mscale(mscale_all_dim).powi(2),
            _ => 1.0,
        };
        Ok(Rope { frequencies, attention_factor: attention_factor as f32, softmax_factor: softmax_gain as f32 })
    }

    /// Returns the longest context. Qwen's model cards have users add YaRN and leave `max_position_embeddings` as it
    /// was, so YaRN reaches `factor` times the original length whatever that key says.
    pub fn max_context(&self) -> u32 {
        let scaled_context = self.factor() * self.original_context;
        let context = match self.rope_type {
            RopeType::Yarn => scaled_context.max(self.max_position_embeddings),
            RopeType::Longrope => self.original_context.min(self.max_position_embeddings),
            _ => self.max_position_embeddings,
        };
        (context as u32).clamp(1, LARGEST_SIZE)
    }

    /// Returns the scaling of queries by their position, if `llama_4_scaling_beta` asks for it.
    pub fn temperature(&self) -> Result<Option<TemperatureTuning>> {
        const KEY: &str = "llama_4_scaling_beta";
        let Some(beta) = self.non_zero(KEY, self.section.get(KEY)?, 100.0)? else { return Ok(None) };
        Ok(Some(TemperatureTuning {
            beta: beta as f32,
            period: self.section.size("original_max_position_embeddings")?,
        }))
    }

    /// Only the fastest pairs rotate, at the frequencies that they would have in a whole head.
    fn scale_proportional(&self, frequencies: &mut [f64]) {
        let rotating_pairs = (self.partial_rotary_factor * frequencies.len() as f64) as usize;
        for (pair, frequency) in frequencies.iter_mut().enumerate() {
            *frequency = if pair < rotating_pairs { *frequency / self.factor() } else { 0.0 };
        }
    }

    /// Pairs that rotate often within the original context keep their frequency, and slow ones are slowed further.
    fn scale_llama3(&self, frequencies: &mut [f64]) -> Result<()> {
        let factor = self.required("factor", self.parameters.factor)?;
        let low = self.required("low_freq_factor", self.parameters.low_freq_factor)?;
        let high = self.required("high_freq_factor", self.parameters.high_freq_factor)?;
        if high < low {
            return Err(self.section.refuse("high_freq_factor", "must be at least `low_freq_factor`"));
        }
        for frequency in frequencies {
            let rotations = self.original_context * *frequency / TAU;
            let kept = if rotations >= high { 1.0 } else { ((rotations - low) / (high - low)).max(0.0) };
            *frequency *= kept + (1.0 - kept) / factor;
        }
        Ok(())
    }

    /// Applies Peng et al., "YaRN: Efficient Context Window Extension of Large Language Models" (2023), and returns
    /// the attention factor.
    fn scale_yarn(&self, frequencies: &mut [f64]) -> Result<f64> {
        let parameters = &self.parameters;
        let beta_fast = self.non_zero("beta_fast", parameters.beta_fast, 1e30)?.unwrap_or(32.0);
        let beta_slow = self.non_zero("beta_slow", parameters.beta_slow, 1e30)?.unwrap_or(1.0);
        if self.theta <= 1.0 {
            return Err(self.section.refuse("rope_type", "is YaRN, which needs a `rope_theta` above 1"));
        }
        // This is the index of the pair that makes so many rotations within the original context.
        let rotary_dim = 2.0 * frequencies.len() as f64;
        let pair_with =
            |rotations: f64| rotary_dim * (self.original_context / (TAU * rotations)).ln() / (2.0 * self.theta.ln());
        let (mut low, mut high) = (pair_with(beta_fast), pair_with(beta_slow));
        if parameters.truncate.unwrap_or(true) {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0), high.min(rotary_dim - 1.0));
        let ramp_length = if high == low { 0.001 } else { high - low };
        for (pair, frequency) in frequencies.iter_mut().enumerate() {
            let ramp = ((pair as f64 - low) / ramp_length).clamp(0.0, 1.0);
            *frequency *= 1.0 - ramp + ramp / self.factor();
        }

        let mscale = self.non_zero("mscale", parameters.mscale, 100.0)?;
        let mscale_all_dim = self.non_zero("mscale_all_dim", parameters.mscale_all_dim, 100.0)?;
        Ok(match (parameters.attention_factor, mscale, mscale_all_dim) {
            (Some(attention_factor), ..) => attention_factor.get(),
            (None, Some(mscale), Some(all_dim)) => self.yarn_mscale(mscale) / self.yarn_mscale(all_dim),
            _ => self.yarn_mscale(1.0),
        })
    }

    fn yarn_mscale(&self, weight: f64) -> f64 {
        1.0 + 0.1 * weight * self.factor().ln().max(0.0)
    }

    /// Applies LongRoPE's factors for sequences within the original context, and returns the attention factor.
    fn scale_longrope(&self, frequencies: &mut [f64]) -> Result<f64> {
        let short_factor = self.parameters.short_factor.as_deref().unwrap_or_default();
        if short_factor.len() != frequencies.len() {
            return Err(self.section.refuse("short_factor", format!("must list {} numbers", frequencies.len())));
        }
        for (frequency, factor) in frequencies.iter_mut().zip(short_factor) {
            *frequency /= factor.get();
        }
        let factor = self.parameters.factor.map_or(self.max_position_embeddings / self.original_context, Positive::get);
        let implied = (1.0 + factor.ln().max(0.0) / self.original_context.ln()).sqrt();
        Ok(self.parameters.attention_factor.map_or(implied, Positive::get))
    }

    /// A `factor` that is written as null stands for the ratio of the two context lengths.
    fn factor(&self) -> f64 {
        match self.parameters.factor {
            Some(factor) => factor.get(),
            None if self.section.has("factor") => self.max_position_embeddings / self.original_context,
            None => 1.0,
        }
    }

    fn required(&self, key: &str, value: Option<Positive>) -> Result<f64> {
        value.map(Positive::get).ok_or_else(|| self.section.refuse(key, "is missing"))
    }

    fn non_zero(&self, key: &str, value: Option<f64>, most: f64) -> Result<Option<f64>> {
        if value.is_some_and(|value| !(0.0..=most).contains(&value)) {
            return Err(self.section.refuse(key, format!("must be from 0 to {most:e}")));
        }
        Ok(value.filter(|value| *value != 0.0))
    }

    fn refuse_partial(&self, problem: &str) -> crate::Error {
        let config = if self.parameters.partial_rotary_factor.is_some() { &self.section } else { &self.top_level };
        config.refuse("partial_rotary_factor", problem)
    }
}
