//! EAGLE3: one Llama layer, fed with the target's hidden states from three depths, and a head over a smaller
//! vocabulary.
//!
//! Li et al., "EAGLE-3: Scaling up Inference Acceleration of Large Language Models via Training-Time Test" (2025).

use serde::Deserialize;
use serde_json::json;

use super::{Files, LayerSide, aux_layers, expect_neutral, expect_size};
use crate::config::{Config, Epsilon, Size};
use crate::kernels::{self, Causality, Epilogue, MatmulInput, NormOutputs, RowCopy, Tensor};
use crate::layers::{
    AttentionMode, AttentionSpec, AuxHiddenStates, DRAFT_INPUT, DRAFT_LOGITS, DraftMethod, DraftResidual, Drafter,
    EmbeddingConcat, FeedForwardSpec, GroupedAttention, Hidden, Layer, Mlp, Model, ModelBuilder, Norm, Pass, Target,
    load_hidden_state, save_hidden_state,
};
use crate::models::common::{HeadsConfig, RopeConfig, SILU, expect_flag, expect_one_of};
use crate::weights::{MatrixId, MatrixSpec, VectorId};
use crate::{Error, Result};

pub struct Eagle3 {
    aux_layers: Vec<usize>,
    aux_hidden_states: AuxHiddenStates,
    /// This projects the aux hidden states to the draft's hidden size.
    fc: MatrixId,
    /// A draft without an embedding of its own borrows the target's.
    embedding: Option<MatrixId>,
    concat: EmbeddingConcat,
    residual: DraftResidual,
    norm_before_residual: bool,
    attention: GroupedAttention,
    mlp: Mlp,
    final_norm: Norm,
    head: MatrixId,
    /// This gives each of the target's tokens its row in the head.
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

pub async fn declare(files: Files<'_>, builder: &mut ModelBuilder, target: &Model) -> Result<Eagle3> {
    let config = &files.config.with_defaults(json!({ "rms_norm_eps": 1e-6 }));
    refuse_other_variants(config)?;
    let keys: Eagle3Config = config.read()?;
    let (width, vocab_size) = (keys.hidden_size.get(), target.embedding_and_head.vocab_size);
    match keys.target_hidden_size {
        Some(size) => expect_size(config, "target_hidden_size", Some(size), target.embedding_and_head.hidden_size)?,
        None => expect_size(config, "hidden_size", Some(keys.hidden_size), target.embedding_and_head.hidden_size)?,
    }
    expect_size(config, "vocab_size", Some(keys.vocab_size), vocab_size)?;
    let draft_vocab_size = keys.draft_vocab_size.map_or(vocab_size, Size::get);
    if draft_vocab_size > vocab_size {
        return Err(
            config.refuse("draft_vocab_size", format!("is {draft_vocab_size}; it must be at most {vocab_size}"))
        );
    }
    let head_rows = head_rows(files, draft_vocab_size, vocab_size).await?;
    let aux_layers = read_aux_layers(config, target)?;
    let aux_hidden_states = AuxHiddenStates::of(&aux_layers, target.embedding_and_head.hidden_size);
    let epsilon = keys.rms_norm_eps.get();
    let heads = HeadsConfig::read(config)?;
    let rope = RopeConfig::read(config)?.whole_head(heads.size)?;
    let spec = AttentionSpec {
        frequencies: rope.frequencies,
        attention_factor: rope.attention_factor,
        input_width: Some(2 * width),
        ..AttentionSpec::plain(heads)
    };

    builder.weights.remap_names(|name| Some(format!("midlayer.{}", name.strip_prefix("layers.0.")?)));
    builder.weights.skip(|name| ["d2t", "t2d"].contains(&name) || name.ends_with("rotary_emb.inv_freq"));
    let is_table = |name: &str| builder.weights.canonical_name(name).starts_with("embed_tokens.");
    let has_table = files.tensors.is_some_and(|index| index.tensors().any(|tensor| is_table(&tensor.name)));
    let table = (has_table || width != target.embedding_and_head.hidden_size)
        .then(|| MatrixSpec::single("embed_tokens".into(), vocab_size, width));
    let [embedding_norm, hidden_norm, mlp_norm, final_norm] =
        ["midlayer.input_layernorm", "midlayer.hidden_norm", "midlayer.post_attention_layernorm", "norm"]
            .map(|module| Norm::declare(builder, module, width, epsilon));
    let mlp = FeedForwardSpec::gated("midlayer.mlp", width, keys.intermediate_size.get());
    let head = MatrixSpec::single("lm_head".into(), draft_vocab_size, width).with_input_norm(final_norm.weight);
    Ok(Eagle3 {
        fc: builder.weights.matrix(MatrixSpec::single("fc".into(), width, aux_hidden_states.width)),
        aux_layers,
        aux_hidden_states,
        embedding: table.map(|table| builder.weights.matrix(table)),
        concat: EmbeddingConcat { embedding_norm, hidden_norm, zero_at_start: false },
        residual: DraftResidual { width },
        norm_before_residual: keys.norm_before_residual,
        attention: GroupedAttention::declare(builder, "midlayer.self_attn", width, None, spec),
        mlp: Mlp::declare(builder, mlp_norm, mlp),
        final_norm,
        head: builder.weights.matrix(head),
        head_rows: builder.table([], move |[]| head_rows.clone()),
    })
}

fn refuse_other_variants(config: &Config) -> Result<()> {
    expect_one_of(config, "hidden_act", SILU)?;
    expect_neutral(config, "num_hidden_layers", 1.0)?;
    expect_neutral(config, "logit_scale", 1.0)?;
    for key in ["norm_before_fc", "fc_norm", "norm_output", "attention_bias", "mlp_bias"] {
        expect_flag(config, key, false)?;
    }
    config.section("eagle_config")?.map_or(Ok(()), |section| expect_flag(&section, "use_aux_hidden_state", true))
}

fn read_aux_layers(config: &Config, target: &Model) -> Result<Vec<usize>> {
    const KEY: &str = "eagle_aux_hidden_state_layer_ids";
    let layers = target.layers.len() as u32;
    let listed = config.or(KEY, vec![2, layers / 2, layers.saturating_sub(3)])?;
    let mut aux_layers = aux_layers(config, KEY, &listed, LayerSide::Input, target)?;
    aux_layers.sort_unstable();
    if aux_layers.windows(2).any(|pair| pair[0] == pair[1]) {
        return Err(config.refuse(KEY, format!("comes to {aux_layers:?}, which repeats a layer")));
    }
    Ok(aux_layers)
}

/// Returns each token's row in the head, or −1 if it has none. Row `i` stands for the token `i + d2t[i]`.
async fn head_rows(files: Files<'_>, rows: u32, vocab_size: u32) -> Result<Vec<f32>> {
    let refuse = |problem: String| Error::Checkpoint(format!("the tensor `d2t` {problem}"));
    let offsets = match files.tensors {
        Some(index) => match index.get("d2t").or(index.get("model.d2t")) {
            Some(tensor) => files.checkpoint.integers(tensor, rows).await?,
            None if rows < vocab_size => {
                return Err(refuse("is missing, and the draft's vocabulary is smaller".into()));
            }
            None => vec![0; rows as usize],
        },
        None => vec![0; rows as usize],
    };
    let mut head_rows = vec![-1.0; vocab_size as usize];
    for (row, offset) in (0..).zip(offsets) {
        let token = offset.saturating_add(row);
        match usize::try_from(token).ok().and_then(|token| head_rows.get_mut(token)) {
            Some(place) if *place < 0.0 => *place = row as f32,
            Some(_) => return Err(refuse(format!("leads to the token {token} twice"))),
            None => return Err(refuse(format!("leads to the token {token}, and the target has {vocab_size}"))),
        }
    }
    Ok(head_rows)
}

impl Eagle3 {
    /// Joins hidden states with the embeddings of the next tokens, into the input of the attention.
    fn record_input(&self, pass: &mut Pass, target: Target, previous: &Tensor) -> Result<NormOutputs> {
        let table = match self.embedding {
            Some(own) => &pass.weights[own],
            None => &target.weights[target.embedding_and_head.embedding],
        };
        let joined = self.concat.record(pass, table, target.sampler, previous)?;
        Ok(MatmulInput::plain(&joined).into())
    }
}

impl Drafter for Eagle3 {
    fn method(&self) -> DraftMethod {
        DraftMethod::AutoregressiveHead
    }

    fn aux_layers(&self) -> &[usize] {
        &self.aux_layers
    }

    fn record_extend(&self, pass: &mut Pass, target: Target) -> Result<()> {
        let aux = self.aux_hidden_states.tensor(pass)?;
        let projected = pass.project(&DRAFT_INPUT, self.fc, &mut MatmulInput::plain(&aux), Epilogue::Store)?;
        save_hidden_state(pass, &projected, None)?;
        let inputs = &mut self.record_input(pass, target, &projected)?;
        self.attention.record_cache_write(pass, inputs)
    }

    fn record_forward(&self, pass: &mut Pass, target: Target, _: bool) -> Result<()> {
        let previous = load_hidden_state(pass, self.residual.width)?;
        let inputs = &mut self.record_input(pass, target, &previous)?;
        let residual = &self.residual.tensor(pass)?;
        let norm = self.norm_before_residual.then(|| self.concat.hidden_norm.loaded(pass.weights));
        kernels::copy_rows(&mut pass.recorder, &previous, RowCopy { norm, ..RowCopy::default() }, residual)?;
        self.attention.record(pass, inputs, Causality::Causal, Epilogue::Add, residual)?;
        self.mlp.record(pass, &mut Hidden::new(residual), AttentionMode::Causal)?;
        save_hidden_state(pass, residual, None)
    }

    fn record_sampling(&self, pass: &mut Pass, target: Target, logits: &Tensor) -> Result<()> {
        let residual = self.residual.tensor(pass)?;
        let own_logits =
            pass.recorder.tensor_with_rows(&DRAFT_LOGITS, logits.rows() as usize, pass.weights[self.head].rows)?;
        let input = &mut self.final_norm.of(pass.weights, &residual).at_outputs();
        pass.matmul(self.head, input, Epilogue::Store, &own_logits)?;
        kernels::scatter_logits(&mut pass.recorder, &own_logits, &pass.weights[self.head_rows], logits)?;
        kernels::sample(&mut pass.recorder, logits, target.sampler)
    }
}
