//! ZAYA's tensors in its two layouts. A legacy layer is half a block, and holds the scaling of the half before it.

use crate::kernels::Epilogue;
use crate::layers::{CcaNames, FeedForwardSpec, MlpRouterNames};
use crate::weights::MatrixSpec;

#[derive(Clone, Copy)]
pub struct Names {
    pub legacy: bool,
    /// The model has so many blocks, each of which is attention and experts.
    pub blocks: usize,
}

impl Names {
    /// Returns how the names of the embedding's own scale and bias start.
    pub fn input_scaling(self) -> String {
        if self.legacy { "model.layers.0.res_scale.hidden_states" } else { "model.input_hidden_states" }.into()
    }

    /// Returns the norm before a block's attention. For the block after the last, this is the final norm.
    pub fn attention_norm(self, block: usize) -> String {
        match (block < self.blocks, self.legacy) {
            (true, _) => self.within(block, 0, "input_layernorm", "input_norm"),
            (false, true) => "model.final_norm".into(),
            (false, false) => "model.norm".into(),
        }
    }

    pub fn attention(self, block: usize) -> CcaNames {
        let module = self.within(block, 0, "self_attn.qkv_proj", "self_attn.qkv");
        let name = |(native, legacy)| format!("{module}.{}", if self.legacy { legacy } else { native });
        let projections = [
            ("q_proj", "linear_q"),
            ("k_proj", "linear_k"),
            ("v_proj_current", "val_proj1"),
            ("v_proj_delayed", "val_proj2"),
        ];
        CcaNames {
            projections: projections.map(name),
            convolutions: [("conv_qk_depthwise", "conv_qk.0"), ("conv_qk_grouped", "conv_qk.1")].map(name),
            temperature: self.within(block, 0, "self_attn.qk_norm.temp", "self_attn.qkv.temp"),
            output: self.within(block, 0, "self_attn.o_proj", "self_attn.o_proj"),
        }
    }

    pub fn attention_scalings(self, block: usize) -> [Option<String>; 2] {
        scalings(&self.within(block, 1, "post_attention_residual_scale", "res_scale"))
    }

    pub fn experts_norm(self, block: usize) -> String {
        self.within(block, 1, "post_attention_layernorm", "input_norm")
    }

    pub fn router(self, block: usize) -> MlpRouterNames {
        let module = self.within(block, 1, "mlp.gate", "zaya_block.router");
        let layers = if self.legacy { ["0", "2", "4"] } else { ["fc1", "fc2", "out_proj"] };
        MlpRouterNames {
            down: format!("{module}.down_proj"),
            state_scale: format!("{module}.router_states_scale"),
            norm: format!("{module}.{}", if self.legacy { "rmsnorm_eda" } else { "router_mlp.norm" }),
            layers: layers.map(|layer| format!("{module}.router_mlp.{layer}")),
            balancing_bias: format!("{module}.balancing_biases"),
        }
    }

    pub fn experts(self, block: usize, count: u32, hidden_size: u32, intermediate_size: u32) -> FeedForwardSpec {
        let module = self.within(block, 1, "mlp.experts", "zaya_block.experts.local_experts");
        let activation = Epilogue::SwiGlu;
        if self.legacy {
            return FeedForwardSpec::experts(count, |index| FeedForwardSpec {
                up: MatrixSpec::halves(format!("{module}.{index}.linear_fc1"), intermediate_size, hidden_size),
                activation,
                down: MatrixSpec::single(format!("{module}.{index}.linear_fc2"), hidden_size, intermediate_size),
            });
        }
        FeedForwardSpec {
            up: MatrixSpec::stacked_experts(
                format!("{module}.gate_up_proj"),
                count,
                intermediate_size,
                hidden_size,
                true,
            ),
            activation,
            down: MatrixSpec::stacked_experts(
                format!("{module}.down_proj"),
                count,
                hidden_size,
                intermediate_size,
                false,
            ),
        }
    }

    pub fn experts_scalings(self, block: usize) -> [Option<String>; 2] {
        if self.legacy && block + 1 == self.blocks {
            return scalings("model.res_scale");
        }
        scalings(&self.within(block, 2, "post_mlp_residual_scale", "res_scale"))
    }

    /// Returns a name in a native block, or in the legacy layer that is `half` layers from the block's first.
    fn within(self, block: usize, half: usize, native: &str, legacy: &str) -> String {
        if self.legacy {
            format!("model.layers.{}.{legacy}", 2 * block + half)
        } else {
            format!("model.layers.{block}.{native}")
        }
    }
}

/// Returns how the names start of the residual's scale and bias, and of the update's.
fn scalings(module: &str) -> [Option<String>; 2] {
    ["residual", "hidden_states"].map(|part| Some(format!("{module}.{part}")))
}
