//! Finds the rows of the GPU's fused matrices that a module or a parameter of the trained model stands for.

use std::collections::HashMap;
use std::ops::Range;

use crate::weights::Manifest;

/// Some rows of one matrix of the manifest.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub matrix: usize,
    /// One expert, or all of them for a parameter that stacks them. A dense matrix counts as one expert.
    pub experts: Range<u32>,
    /// The rows within each expert, counted as if its parts lay one below the other.
    pub rows: Range<u32>,
}

pub struct Targets<'a> {
    manifest: &'a Manifest,
    /// The index of a matrix and of a module within it, by the name that an adapter has for the module.
    modules: HashMap<&'a str, (usize, usize)>,
    /// The index of a matrix of experts, by the name of the parameter in which transformers stacks them.
    stacked_experts: HashMap<String, usize>,
}

impl<'a> Targets<'a> {
    pub fn new(manifest: &'a Manifest) -> Self {
        let (mut modules, mut stacked_experts) = (HashMap::new(), HashMap::new());
        for (matrix, spec) in manifest.matrices.iter().enumerate() {
            for (index, module) in spec.modules.iter().enumerate() {
                if let Some(name) = &module.lora_name {
                    modules.insert(name.as_str(), (matrix, index));
                }
            }
            if let Some(name) = spec.stacked_experts_name() {
                stacked_experts.insert(name, matrix);
            }
        }
        Self { manifest, modules, stacked_experts }
    }

    /// Finds a linear module by the name that it had in training. `rows` is the height that the adapter gives it.
    pub fn module(&self, name: &str, rows: u32) -> Option<Target> {
        self.whole_module(name).or_else(|| self.part_of_fused_qkv(&self.manifest.canonical_name(name), rows))
    }

    /// Finds a linear module that the checkpoint stores by itself.
    pub fn whole_module(&self, name: &str) -> Option<Target> {
        self.declared_module(&self.manifest.canonical_name(name))
    }

    /// Finds a parameter that stacks all experts, such as `mlp.experts.gate_up_proj`.
    pub fn stacked_experts(&self, name: &str) -> Option<Target> {
        let matrix = *self.stacked_experts.get(&self.manifest.canonical_name(name))?;
        let spec = &self.manifest.matrices[matrix];
        Some(Target { matrix, experts: 0..spec.experts, rows: 0..spec.rows() })
    }

    fn declared_module(&self, name: &str) -> Option<Target> {
        let &(matrix, module) = self.modules.get(name)?;
        let (expert, rows) = self.manifest.matrices[matrix].place_of(module);
        Some(Target { matrix, experts: expert..expert + 1, rows })
    }

    /// transformers splits a checkpoint's `query_key_value` into three modules, and adapters are trained on those. The
    /// keys and the values are equally high.
    fn part_of_fused_qkv(&self, name: &str, rows: u32) -> Option<Target> {
        let (attention, part) = name.rsplit_once('.')?;
        let fused = self.declared_module(&format!("{attention}.query_key_value"))?;
        let first_row = match part {
            "q_proj" => 0,
            "k_proj" => fused.rows.end.checked_sub(rows.checked_mul(2)?)?,
            "v_proj" => fused.rows.end.checked_sub(rows)?,
            _ => return None,
        };
        (rows < fused.rows.end).then(|| Target { rows: first_row..first_row + rows, ..fused })
    }
}
