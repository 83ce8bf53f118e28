//! EAGLE3: one Llama layer, fed with the target's stream from three depths, and a head over a smaller vocabulary.
//!
//! Li et al., "EAGLE-3: Scaling up Inference Acceleration of Large Language Models via Training-Time Test" (2025).

use serde::Deserialize;
use serde_json::json;

use super::{Files, expect_neutral, expect_size, taps};
use crate::config::{Config, Epsilon, Size};
use crate::kernels::{Epilogue, Operand, Splice, Tensor};
use crate::layers::{
    AttentionSpec, Blueprint, Drafter, FeedForwardSpec, Gait, GroupedAttention, Layer, Mlp, Model, Norm, Pairing, Pass,
    Target, draft_stream, features, hand_on, handed_on, tapped,
};
use crate::models::common::{HeadsConfig, RopeConfig, SILU, expect_flag, expect_one_of};
use crate::weights::{MatrixId, MatrixSpec, VectorId};
use crate::{Error, Result};

pub struct Eagle3 {
    taps: Vec<usize>,
    fuse: MatrixId,
    /// Unless it borrows the target's.
    embedding: Option<MatrixId>,
    pairing: Pairing,
    norm_before_residual: bool,
    attention: GroupedAttention,
    mlp: Mlp,
    final_norm: Norm,
    head: MatrixId,
    /// For each of the target's tokens, its row in the head.
    head_rows: VectorId,
}

/// The keys besides those of [`HeadsConfig`] and [`RopeConfig`].
#[derive(Deserialize)]
struct Eagle3Config {
    hidden_size: Size,
    /// Without this, the target has the draft's hidden size.
    target_hidden_size: Option<Size>,
    intermediate_size: Size,
    vocab_size: Size,
    /// The draft's head may have rows for only so many of the target's tokens.
    draft_vocab_size: Option<Size>,
    rms_norm_eps: Epsilon,
    #[serde(default)]
    norm_before_residual: bool,
}

pub async fn declare(files: Files<'_>, blueprint: &mut Blueprint, target: &Model) -> Result<Eagle3> {
    let config = &files.config.with_defaults(json!({ "rms_norm_eps": 1e-6 }));
    refuse_other_dialects(config)?;
    let keys: Eagle3Config = config.read()?;
    let (width, vocabulary) = (keys.hidden_size.get(), target.ends.vocabulary);
    match keys.target_hidden_size {
        Some(size) => expect_size(config, "target_hidden_size", Some(size), target.ends.width)?,
        None => expect_size(config, "hidden_size", Some(keys.hidden_size), target.ends.width)?,
    }
    expect_size(config, "vocab_size", Some(keys.vocab_size), vocabulary)?;
    let own_vocabulary = keys.draft_vocab_size.map_or(vocabulary, Size::get);
    if own_vocabulary > vocabulary {
        return Err(config.refuse("draft_vocab_size", format!("is {own_vocabulary}; it must be at most {vocabulary}")));
    }
    let head_rows = head_rows(files, own_vocabulary, vocabulary).await?;
    let taps = read_taps(config, target)?;
    let epsilon = keys.rms_norm_eps.get();
    let heads = HeadsConfig::read(config)?;
    let rope = RopeConfig::read(config)?.whole_head(heads.size)?;
    let spec = AttentionSpec {
        frequencies: rope.frequencies,
        attention_factor: rope.amplitude,
        input_width: Some(2 * width),
        ..AttentionSpec::plain(heads)
    };

    blueprint.weights.respell(|name| Some(format!("midlayer.{}", name.strip_prefix("layers.0.")?)));
    blueprint.weights.skip(|name| ["d2t", "t2d"].contains(&name) || name.ends_with("rotary_emb.inv_freq"));
    let is_table = |name: &str| blueprint.weights.respelled(name).starts_with("embed_tokens.");
    let has_table = files.tensors.is_some_and(|index| index.tensors().any(|tensor| is_table(&tensor.name)));
    let table =
        (has_table || width != target.ends.width).then(|| MatrixSpec::single("embed_tokens".into(), vocabulary, width));
    let [first, second, before_mlp, final_norm] =
        ["midlayer.input_layernorm", "midlayer.hidden_norm", "midlayer.post_attention_layernorm", "norm"]
            .map(|module| Norm::declare(blueprint, module, width, epsilon));
    let mlp = FeedForwardSpec::gated("midlayer.mlp", width, keys.intermediate_size.get());
    let head = MatrixSpec::single("lm_head".into(), own_vocabulary, width).fed_by(final_norm.gain);
    Ok(Eagle3 {
        fuse: blueprint.weights.matrix(MatrixSpec::single("fc".into(), width, taps.len() as u32 * target.ends.width)),
        taps,
        embedding: table.map(|table| blueprint.weights.matrix(table)),
        pairing: Pairing { norms: [first, second], blank_start: false },
        norm_before_residual: keys.norm_before_residual,
        attention: GroupedAttention::declare(blueprint, "midlayer.self_attn", width, None, spec),
        mlp: Mlp::declare(blueprint, before_mlp, mlp),
        final_norm,
        head: blueprint.weights.matrix(head),
        head_rows: blueprint.table([], move |[]| head_rows.clone()),
    })
}

fn refuse_other_dialects(config: &Config) -> Result<()> {
    expect_one_of(config, "hidden_act", SILU)?;
    expect_neutral(config, "num_hidden_layers", 1.0)?;
    expect_neutral(config, "logit_scale", 1.0)?;
    for key in ["norm_before_fc", "fc_norm", "norm_output", "attention_bias", "mlp_bias"] {
        expect_flag(config, key, false)?;
    }
    config.section("eagle_config")?.map_or(Ok(()), |section| expect_flag(&section, "use_aux_hidden_state", true))
}

fn read_taps(config: &Config, target: &Model) -> Result<Vec<usize>> {
    const KEY: &str = "eagle_aux_hidden_state_layer_ids";
    let layers = target.layers.len() as u32;
    let mut taps = taps(config, KEY, &config.or(KEY, vec![2, layers / 2, layers.saturating_sub(3)])?, 0, target)?;
    taps.sort_unstable();
    if taps.windows(2).any(|pair| pair[0] == pair[1]) {
        return Err(config.refuse(KEY, format!("comes to {taps:?}, which repeats a layer")));
    }
    Ok(taps)
}

/// Row `i` of the head stands for the token `i + d2t[i]`. A token with no row gets −1.
async fn head_rows(files: Files<'_>, rows: u32, vocabulary: u32) -> Result<Vec<f32>> {
    let refuse = |problem: String| Error::Checkpoint(format!("the tensor `d2t` {problem}"));
    let offsets = match files.tensors {
        Some(index) => match index.get("d2t").or(index.get("model.d2t")) {
            Some(tensor) => files.checkpoint.integers(tensor, rows).await?,
            None if rows < vocabulary => {
                return Err(refuse("is missing, and the draft's vocabulary is smaller".into()));
            }
            None => vec![0; rows as usize],
        },
        None => vec![0; rows as usize],
    };
    let mut head_rows = vec![-1.0; vocabulary as usize];
    for (row, offset) in (0..).zip(offsets) {
        let token = offset.saturating_add(row);
        match usize::try_from(token).ok().and_then(|token| head_rows.get_mut(token)) {
            Some(place) if *place < 0.0 => *place = row as f32,
            Some(_) => return Err(refuse(format!("leads to the token {token} twice"))),
            None => return Err(refuse(format!("leads to the token {token}, and the target has {vocabulary}"))),
        }
    }
    Ok(head_rows)
}

impl Eagle3 {
    fn pair(&self, pass: &mut Pass, target: Target, features: &Tensor) -> Result<Tensor> {
        let table = self.embedding.map_or(&target.weights[target.ends.embedding], |own| &pass.weights[own]);
        self.pairing.record(pass, target, table, features)
    }
}

impl Drafter for Eagle3 {
    fn gait(&self) -> Gait {
        Gait::Chain
    }

    fn taps(&self) -> &[usize] {
        &self.taps
    }

    fn record_follow(&self, pass: &mut Pass, target: Target) -> Result<()> {
        let (taps, features) = (tapped(pass, &self.taps, target.ends.width)?, features(pass, self.final_norm.width)?);
        pass.kernels.product(&pass.weights[self.fuse], &mut Operand::plain(&taps), Epilogue::Store, &features)?;
        hand_on(pass, &features, None)?;
        let pair = self.pair(pass, target, &features)?;
        self.attention.record_cache(pass, &mut Operand::plain(&pair), None).map(drop)
    }

    fn record_body(&self, pass: &mut Pass, target: Target, _: bool) -> Result<()> {
        let (features, stream) = (handed_on(pass, self.final_norm.width)?, draft_stream(pass, self.final_norm.width)?);
        let pair = self.pair(pass, target, &features)?;
        let norm = self.norm_before_residual.then(|| self.pairing.norms[1].loaded(pass.weights));
        pass.kernels.splice(&features, Splice { norm, ..Splice::default() }, &stream);
        self.attention.record(pass, &mut Operand::plain(&pair), None, Epilogue::Add, &stream)?;
        self.mlp.record(pass, &stream)?;
        hand_on(pass, &stream, None)
    }

    fn record_proposals(&self, pass: &mut Pass, target: Target, logits: &Tensor) -> Result<()> {
        let (stream, head) = (draft_stream(pass, self.final_norm.width)?, &pass.weights[self.head]);
        let own_logits = pass.kernels.few_rows_tensor("own logits", head.rows)?;
        let input = &mut self.final_norm.of(pass.weights, &stream).at_outputs();
        pass.kernels.product(head, input, Epilogue::Store, &own_logits)?;
        pass.kernels.spread(&own_logits, &pass.weights[self.head_rows], logits);
        pass.kernels.sample(logits, target.sampler)
    }
}
