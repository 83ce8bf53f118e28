//! Grouped-query attention.

use super::{Blueprint, Layer, Norm, Pass, PoolId};
use crate::Result;
use crate::kernels::{Epilogue, HeadEncoding, Heads, KvCache, MAX_HEAD_SIZE, Tensor};
use crate::weights::{Config, MatrixId, MatrixSpec};

const MAX_HEADS: u32 = 1024;

/// The modules within the layer's own.
#[derive(Clone, Copy, Debug)]
pub struct AttentionNames {
    /// One with the rows of `q_proj`, `k_proj` and `v_proj`, in place of those.
    pub fused: Option<&'static str>,
    /// For queries, and for keys.
    pub head_norms: [&'static str; 2],
    pub output: &'static str,
}

impl AttentionNames {
    pub const USUAL: Self = Self { fused: None, head_norms: ["q_norm", "k_norm"], output: "o_proj" };
}

#[derive(Clone, Debug)]
pub struct AttentionSpec {
    pub names: AttentionNames,
    pub heads: Heads,
    /// For RoPE; empty if there is none.
    pub frequencies: Vec<f64>,
    /// The epsilon of the norms of queries and keys, if there are such.
    pub head_norms: Option<f32>,
    pub input_bias: bool,
    pub output_bias: bool,
}

/// `x += o_proj(attention(norm(x)))`
pub struct Attention {
    norm: Norm,
    heads: Heads,
    frequencies: Vec<f64>,
    head_norms: Option<[Norm; 2]>,
    fused: MatrixId,
    output: MatrixId,
    pools: [PoolId; 2],
}

impl Attention {
    pub fn declare(blueprint: &mut Blueprint, module: &str, norm: Norm, spec: AttentionSpec) -> Self {
        let AttentionSpec { names, heads, frequencies, .. } = spec;
        let (query_width, kv_width) = (heads.query * heads.size, heads.kv * heads.size);
        let parts = [("q", query_width), ("k", kv_width), ("v", kv_width)];
        let fused = match names.fused {
            Some(name) => MatrixSpec::single(format!("{module}.{name}"), query_width + 2 * kv_width, norm.width),
            None => MatrixSpec::stacked(parts.map(|(part, rows)| (format!("{module}.{part}_proj"), rows)), norm.width),
        };
        let output = MatrixSpec::single(format!("{module}.{}", names.output), norm.width, query_width);
        Self {
            norm,
            heads,
            frequencies,
            head_norms: spec.head_norms.map(|epsilon| {
                names.head_norms.map(|name| Norm::declare(blueprint, &format!("{module}.{name}"), heads.size, epsilon))
            }),
            fused: blueprint.weights.matrix(fused.with_bias(spec.input_bias).fed_by(norm.gain)),
            output: blueprint.weights.matrix(output.with_bias(spec.output_bias)),
            pools: [kv_width; 2].map(|width| blueprint.state.pool(width)),
        }
    }
}

impl Layer for Attention {
    fn record(&self, pass: &mut Pass, stream: &Tensor) -> Result<()> {
        let fused =
            pass.project("fused heads", self.fused, &mut self.norm.of(pass.weights, stream), Epilogue::Store)?;
        let norms = self.head_norms.map(|norms| norms.map(|norm| norm.loaded(pass.weights)));
        let encoding = HeadEncoding { norms, frequencies: &self.frequencies };
        let cache = KvCache { keys: &pass.state[self.pools[0]], values: &pass.state[self.pools[1]] };
        let queries = pass.kernels.place_heads(&fused, self.heads, encoding, cache)?;
        let attended = pass.kernels.attend(&queries, self.heads, cache)?;
        pass.add_product(self.output, &attended, stream)
    }
}

/// Checks that the kernels can run heads of this shape, given as each number with the key that it came from.
pub fn read_heads(config: &Config, query: (&str, u32), kv: (&str, u32), size: (&str, u32)) -> Result<Heads> {
    if query.1 > MAX_HEADS {
        Err(config.refuse(query.0, format!("is {}; the limit is {MAX_HEADS}", query.1)))
    } else if !query.1.is_multiple_of(kv.1) {
        Err(config.refuse(kv.0, format!("is {}, which does not divide the {} query heads", kv.1, query.1)))
    } else if !size.1.is_multiple_of(4) || !(4..=MAX_HEAD_SIZE).contains(&size.1) {
        Err(config.refuse(size.0, format!("is {}; it must be a multiple of 4, from 4 to {MAX_HEAD_SIZE}", size.1)))
    } else {
        Ok(Heads { query: query.1, kv: kv.1, size: size.1, window: None })
    }
}
