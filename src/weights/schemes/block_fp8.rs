//! FP8 with a scale for each block of a matrix, as DeepSeek and GLM are released.

use std::ops::Range;

use crate::config::Config;
use crate::error::Result;
use crate::kernels::{Format, GROUP};
use crate::weights::schemes::quant::CONFIG_KEY;
use crate::weights::spec::matrix::Module;

pub const METHOD: &str = "fp8";
pub const SIZE_KEY: &str = "weight_block_size";

/// The weights that share a scale. The last block on either axis of a matrix may be short.
#[derive(Clone, Copy, Debug)]
pub struct ScaleBlock {
    pub rows: u32,
    pub columns: u32,
}

impl ScaleBlock {
    /// Reads the block size of such a release, or of a quantised checkpoint that was saved from one.
    pub fn of(config: &Config) -> Result<Option<Self>> {
        let Some(section) = config.section(CONFIG_KEY)? else { return Ok(None) };
        if section.or("quant_method", String::new())? != METHOD && !section.has(SIZE_KEY) {
            return Ok(None);
        }
        if let Some(other) = section.get::<String>("fmt")?.filter(|name| name != "e4m3" && name != "e4m3fnuz") {
            return Err(section.refuse("fmt", format!("is {other:?}; only e4m3 and e4m3fnuz are supported")));
        }
        // Without blocks, each module has one scale.
        section.size_list(SIZE_KEY)?.map(|_| Self::read(&section, SIZE_KEY)).transpose()
    }

    /// Reads the `[rows, columns]` under `key`.
    pub fn read(section: &Config, key: &str) -> Result<Self> {
        match section.size_list(key)?.as_deref() {
            Some(&[rows, columns]) if rows > 0 && columns > 0 && columns.is_multiple_of(GROUP) => {
                Ok(Self { rows, columns })
            }
            _ => Err(section.refuse(key, format!("must be [rows, columns], the columns a multiple of {GROUP}"))),
        }
    }

    pub fn format(self) -> Format {
        Format::BlockFp8 { block_columns: self.columns }
    }

    /// Returns the shape of a module's scales. In a tensor of all experts, each has a grid of its own.
    pub fn grid_shape(self, module: &Module, columns: u32) -> Vec<u64> {
        let mut shape = module.shape(columns.div_ceil(self.columns).into());
        shape[module.row_shape.len() - 1] = module.expert_rows().div_ceil(self.rows.into());
        shape
    }

    /// Returns the group scales and the row scales of some of a module's `rows`, from its whole `grid`.
    pub fn expand(self, grid: &[f32], module: &Module, columns: u32, rows: Range<u64>) -> (Vec<u8>, Vec<f32>) {
        let (height, block_rows) = (module.expert_rows(), u64::from(self.rows));
        let (blocks, row_bytes) = (columns.div_ceil(self.columns) as usize, self.format().group_scale_bytes(columns));
        let (mut group_scales, mut row_scales) = (Vec::new(), Vec::new());
        for row in rows {
            let grid_row = row / height * height.div_ceil(block_rows) + row % height / block_rows;
            let scales = &grid[grid_row as usize * blocks..][..blocks];
            // Dividing by a power of two rounds nothing. What is left is under 2, so a code times it fits an f16.
            let largest = scales.iter().fold(f32::MIN_POSITIVE, |largest, scale| scale.abs().max(largest));
            let row_scale = f32::from_bits(largest.to_bits() & f32::INFINITY.to_bits());
            row_scales.push(row_scale);
            group_scales.extend(scales.iter().flat_map(|scale| (scale / row_scale).to_le_bytes()));
            group_scales.resize(row_scales.len() * row_bytes as usize, 0);
        }
        (group_scales, row_scales)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::weights::testing::message;

    #[test]
    fn a_block_that_cannot_be_read_is_refused_by_its_key() {
        let sizes = ["128", "[128]", "[0, 128]", "[128, 0]", "[128, 24]", "[1, 16, 16]", "[-1, 16]"];
        let sizes = sizes.map(|size| (SIZE_KEY, size));
        for (key, value) in sizes.into_iter().chain([("fmt", "\"e5m2\"")]) {
            let json = format!(r#"{{"{CONFIG_KEY}": {{"quant_method": "fp8", "{key}": {value}}}}}"#);
            let refusal = message(ScaleBlock::of(&Config::parse("config.json", json).unwrap()));
            assert!(refusal.contains(&format!("`{CONFIG_KEY}.{key}`")), "{refusal}");
        }
    }

    #[test]
    fn each_expert_has_its_own_grid_with_short_edge_blocks() {
        let module = Module {
            lora_name: None,
            name: String::new(),
            weight: String::new(),
            row_shape: vec![2, 3],
            bias: None,
            is_transposed: false,
        };
        let block = ScaleBlock { rows: 2, columns: 16 };
        assert_eq!(block.grid_shape(&module, 40), [2, 2, 3]);
        let grid: Vec<f32> = (1..=12u8).map(f32::from).collect();
        let (group_scales, row_scales) = block.expand(&grid, &module, 40, 1..4);
        assert_eq!(row_scales, [2.0, 4.0, 8.0]);
        let group_scales: Vec<f32> = group_scales.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
        assert_eq!(group_scales, [0.5, 1.0, 1.5, 0.0, 1.0, 1.25, 1.5, 0.0, 0.875, 1.0, 1.125, 0.0]);
    }
}
