//! The choice of quantisation, and how `config.json` records it.

use std::fmt;
use std::str::FromStr;

use crate::config::Config;
use crate::error::{Error, Result};
use crate::kernels::{Codes, Format, Grouped};
use crate::printable::printable;
use crate::weights::schemes::mix::q4_format;
use crate::weights::schemes::quantiser::{FIVE_BITS, SIX_BITS};
#[cfg(any(not(target_arch = "wasm32"), feature = "web"))]
use crate::weights::schemes::{block_fp8, methods};
use crate::weights::spec::manifest::Manifest;

pub(in crate::weights) const CONFIG_KEY: &str = "quantization_config";
pub(in crate::weights) const METHOD: &str = "warpweft";
/// This version rises whenever a quantised checkpoint may hold what earlier releases cannot read. Version 2 has modules
/// of five and six bits.
const FORMAT_VERSION: u32 = 2;

/// The format to which a model's matrices are quantised while they load.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Quant {
    /// The matrices stay as they are stored.
    #[default]
    None,
    /// The matrices take about 8.5 bits a weight.
    Q8,
    /// Most matrices take about 4.5 bits a weight, and those that matter most take one or two more.
    Q4,
}

impl Quant {
    /// Every choice, from the largest to the smallest.
    pub const ALL: [Self; 3] = [Self::None, Self::Q8, Self::Q4];

    /// Returns the GPU format of a module of the manifest's matrix number `index` that is stored as `stored`. It is
    /// converted only if that makes it much smaller.
    pub(in crate::weights) fn applied_to(self, stored: Format, manifest: &Manifest, index: usize) -> Format {
        match (self, stored) {
            (Self::Q4, Format::Grouped(Grouped { codes: Codes::Integer(8), .. })) => q4_format(manifest, index),
            (Self::None, _)
            | (_, Format::Q4 | Format::Nvfp4 | Format::Grouped(_))
            | (Self::Q8, Format::Fp8 | Format::BlockFp8 { .. }) => stored,
            (Self::Q8, _) => Format::Q8,
            (Self::Q4, _) => q4_format(manifest, index),
        }
    }

    /// Returns the formats that a saved checkpoint's own modules may have. The first is the usual one.
    pub(in crate::weights) fn saved_formats(self) -> &'static [Format] {
        match self {
            Self::None => &[],
            Self::Q8 => &[Format::Q8],
            Self::Q4 => &[Format::Q4, FIVE_BITS, SIX_BITS],
        }
    }

    /// Reads whether the checkpoint that `config` describes is already in q8 or q4.
    pub(crate) fn stored(config: &Config) -> Result<Self> {
        let Some(section) = config.section(CONFIG_KEY)? else { return Ok(Self::None) };
        if section.or("quant_method", String::new())? != METHOD {
            return Ok(Self::None);
        }
        let version = section.size("format_version")?;
        if version > FORMAT_VERSION {
            let problem = format!("is {version}, and this release reads up to {FORMAT_VERSION}; update warpweft");
            return Err(section.refuse("format_version", problem));
        }
        let name: String = section.require("quant")?;
        let quant = name.parse().ok().filter(|&quant| quant != Self::None);
        quant.ok_or_else(|| section.refuse("quant", format!("must be \"q8\" or \"q4\", not {name:?}")))
    }

    /// Makes `config` describe a checkpoint that is quantised in this way.
    #[cfg(any(not(target_arch = "wasm32"), feature = "web"))]
    pub(in crate::weights) fn record(self, config: &mut Config) {
        // q8 needs nothing of the later version, so earlier releases can still read it.
        let (quant, version) = (self.to_string(), if self == Self::Q8 { 1 } else { FORMAT_VERSION });
        let mut section = serde_json::json!({ "quant_method": METHOD, "format_version": version, "quant": quant });
        // Modules that stay in FP8 cannot be read without their blocks' size.
        if let Ok(Some(block)) = block_fp8::ScaleBlock::of(config) {
            section[block_fp8::SIZE_KEY] = [block.rows, block.columns].into();
        }
        if let Ok(Some(release)) = methods::release_section(config) {
            section[methods::RELEASE_KEY] = release.into();
        }
        config.set(CONFIG_KEY, section);
        // The copy has its weights under the usual names.
        config.remove(crate::weights::container::index::WEIGHTS_KEY);
    }
}

impl fmt::Display for Quant {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::None => "none",
            Self::Q8 => "q8",
            Self::Q4 => "q4",
        })
    }
}

impl FromStr for Quant {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let quant = Self::ALL.into_iter().find(|quant| name.eq_ignore_ascii_case(&quant.to_string()));
        quant.ok_or_else(|| Error::request(format!("`{}` is not one of none, q8 and q4", printable(name))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::CONFIG_FILE;
    use crate::weights::testing::message;

    #[test]
    fn names_parse_back() {
        assert_eq!(Quant::ALL.map(|quant| quant.to_string().parse::<Quant>().unwrap()), Quant::ALL);
        assert!(message("q4_0".parse::<Quant>()).contains("`q4_0` is not one of"));
    }

    #[test]
    fn reads_its_own_record() {
        let mut config = Config::parse(CONFIG_FILE, "{}").unwrap();
        assert_eq!(Quant::stored(&config).unwrap(), Quant::None);
        Quant::Q4.record(&mut config);
        assert_eq!(Quant::stored(&config).unwrap(), Quant::Q4);

        for (section, expected) in [
            (r#"{"quant_method": "warpweft", "format_version": 3, "quant": "q3"}"#, "update warpweft"),
            (r#"{"quant_method": "warpweft", "format_version": 1, "quant": "none"}"#, "`quantization_config.quant`"),
        ] {
            config.set(CONFIG_KEY, serde_json::from_str(section).unwrap());
            assert!(message(Quant::stored(&config)).contains(expected), "{section}");
        }
    }
}
