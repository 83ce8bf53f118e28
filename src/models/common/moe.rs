//! The keys and the tensor names of DeepSeek-V3's and Qwen's mixtures of experts (MoE), which other families borrow.

use serde::Deserialize;

use crate::Result;
use crate::config::{Config, LARGEST_SIZE, Size};
use crate::kernels::{MAX_EXPERTS, MAX_EXPERTS_PER_TOKEN, RouterSpec, ScoringFunc};
use crate::layers::{FeedForwardSpec, LinearRouterSpec, MoeLayerSpec};

/// The keys of a linear router with grouped top-k selection.
#[derive(Debug, Deserialize)]
pub struct RouterConfig {
    n_routed_experts: Size<MAX_EXPERTS>,
    num_experts_per_tok: Size,
    n_group: Option<Size>,
    topk_group: Option<Size>,
    #[serde(default)]
    norm_topk_prob: bool,
    routed_scaling_factor: f32,
}

impl RouterConfig {
    pub fn read(config: &Config, scores: ScoringFunc) -> Result<RouterSpec> {
        let keys: Self = config.read()?;
        let experts = keys.n_routed_experts.get();
        let groups = keys.n_group.map_or(1, Size::get);
        if !experts.is_multiple_of(groups) || (groups > 1 && experts / groups < 2) {
            let problem = format!("is {groups}, but must cut the {experts} experts into equal groups of 2 or more");
            return Err(config.refuse("n_group", problem));
        }
        let kept_groups = if groups > 1 { keys.topk_group.map_or(1, Size::get) } else { 1 };
        if kept_groups > groups {
            return Err(config.refuse("topk_group", format!("is {kept_groups}; it must be at most {groups}")));
        }
        let top_k = keys.num_experts_per_tok.get();
        let most = MAX_EXPERTS_PER_TOKEN.min(experts / groups * kept_groups);
        if top_k > most {
            return Err(config.refuse("num_experts_per_tok", format!("is {top_k}; it must be at most {most}")));
        }
        if !keys.routed_scaling_factor.is_finite() {
            return Err(config.refuse("routed_scaling_factor", "must be finite"));
        }
        Ok(RouterSpec {
            scoring_func: scores,
            experts,
            top_k,
            groups,
            kept_groups,
            renormalise: keys.norm_topk_prob,
            scale: keys.routed_scaling_factor,
        })
    }

    /// Reads a router that takes the top-k of a softmax, with no groups. The keys are those of the two counts.
    pub fn softmax(config: &Config, [experts_key, top_k_key]: [&str; 2], renormalise: bool) -> Result<RouterSpec> {
        let at_most = |key: &str, most: u32| match config.size(key)? {
            count if count <= most => Ok(count),
            count => Err(config.refuse(key, format!("is {count}; it must be at most {most}"))),
        };
        let experts = at_most(experts_key, MAX_EXPERTS)?;
        let top_k = at_most(top_k_key, MAX_EXPERTS_PER_TOKEN.min(experts))?;
        let scoring_func = ScoringFunc::Softmax;
        Ok(RouterSpec { scoring_func, experts, top_k, groups: 1, kept_groups: 1, renormalise, scale: 1.0 })
    }
}

/// A layer of SwiGLU experts, beside which every token may pass through shared experts.
pub struct MoeSpec {
    pub router: RouterSpec,
    /// The name of the router's selection bias within `mlp.gate`, if it has one.
    pub router_bias: Option<&'static str>,
    pub moe_intermediate_size: u32,
    /// The shared experts are one MLP of this width, which is 0 if there are none.
    pub shared_intermediate_size: u32,
    /// Whether that MLP is `shared_expert`, times the sigmoid of `shared_expert_gate`. If not, it is `shared_experts`.
    pub has_shared_gate: bool,
}

impl MoeSpec {
    /// Reads Qwen's keys. A `shared_intermediate_size` above 0 adds a gated shared expert.
    pub fn softmax(config: &Config, renormalise: bool, shared_intermediate_size: u32) -> Result<Self> {
        let config = &config.with_aliases(&[&["num_experts", "num_local_experts"]])?;
        Ok(Self {
            router: RouterConfig::softmax(config, ["num_experts", "num_experts_per_tok"], renormalise)?,
            router_bias: None,
            moe_intermediate_size: config.size("moe_intermediate_size")?,
            shared_intermediate_size,
            has_shared_gate: shared_intermediate_size > 0,
        })
    }

    /// Returns the width of the one MLP that stands for `n_shared_experts` experts of the width `each`.
    pub fn shared_width(config: &Config, n_shared_experts: u32, each: u32) -> Result<u32> {
        n_shared_experts.checked_mul(each).filter(|width| *width <= LARGEST_SIZE).ok_or_else(|| {
            let problem = format!("is {n_shared_experts}, which makes them wider than {LARGEST_SIZE} in all");
            config.refuse("n_shared_experts", problem)
        })
    }

    pub(super) fn experts(&self, module: &str, hidden_size: u32) -> MoeLayerSpec {
        let mlp = |name: &str, width| FeedForwardSpec::gated(&format!("{module}.{name}"), hidden_size, width);
        let expert = |index| mlp(&format!("experts.{index}"), self.moe_intermediate_size);
        let shared = if self.has_shared_gate { "shared_expert" } else { "shared_experts" };
        MoeLayerSpec {
            router: LinearRouterSpec {
                selection_bias: self.router_bias.map(|name| format!("{module}.gate.{name}")),
                shared_gate: self.has_shared_gate.then(|| format!("{module}.shared_expert_gate")),
                ..LinearRouterSpec::plain(format!("{module}.gate"), self.router)
            },
            routed: FeedForwardSpec::experts(self.router.experts, expert),
            shared: (self.shared_intermediate_size > 0).then(|| mlp(shared, self.shared_intermediate_size)),
            latent: None,
        }
    }
}
