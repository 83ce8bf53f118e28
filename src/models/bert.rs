//! BERT and XLM-RoBERTa: encoders with learned positions, and a LayerNorm after each residual connection.

use serde::Deserialize;
use serde_json::json;

use super::common::{Decoder, HeadsConfig, MAX_LAYERS, expect_flag, expect_one_of};
use crate::Result;
use crate::config::{Config, Epsilon, Size};
use crate::kernels::Epilogue;
use crate::layers::{
    AttentionNames, AttentionSpec, Backbone, Block, Classifier, EncoderEmbeddings, EncoderLayer, FeedForwardSpec,
    GroupedAttention, LayerNorm, ModelBuilder, Pooler, PoolingModel, UniformInit,
};
use crate::weights::MatrixSpec;

/// The models that have RoBERTa's positions and classifier.
const ROBERTA_TYPES: [&str; 3] = ["xlm-roberta", "roberta", "camembert"];

#[derive(Deserialize)]
struct BertConfig {
    model_type: String,
    vocab_size: Size,
    hidden_size: Size,
    intermediate_size: Size,
    num_hidden_layers: Size<MAX_LAYERS>,
    max_position_embeddings: Size,
    type_vocab_size: Size,
    layer_norm_eps: Epsilon,
    pad_token_id: Option<u32>,
}

pub fn is_encoder(config: &Config) -> bool {
    config.or("model_type", String::new()).is_ok_and(|name| name == "bert" || ROBERTA_TYPES.contains(&&*name))
}

/// Whether the checkpoint has a head that scores a pair of texts.
pub fn is_cross_encoder(config: &Config) -> Result<bool> {
    Ok(config.or("architectures", Vec::<String>::new())?.iter().any(|name| name.ends_with("ForSequenceClassification")))
}

pub fn declare(
    config: &Config,
    builder: &mut ModelBuilder,
    pooler: Pooler,
    layer_limit: usize,
) -> Result<PoolingModel> {
    let config = &config.with_defaults(json!({
        "vocab_size": 30_522,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "layer_norm_eps": 1e-12,
    }));
    expect_one_of(config, "hidden_act", &["gelu"])?;
    expect_one_of(config, "position_embedding_type", &["absolute"])?;
    expect_flag(config, "is_decoder", false)?;
    let keys: BertConfig = config.read()?;
    let is_roberta = keys.model_type != "bert";
    let [width, intermediate_size] = [keys.hidden_size, keys.intermediate_size].map(Size::get);
    let norm = |builder: &mut ModelBuilder, module: &str| {
        LayerNorm::declare(builder, &format!("{module}.LayerNorm"), width, keys.layer_norm_eps.get())
    };
    let linear = |module: String, rows, columns| MatrixSpec::single(module, rows, columns).with_bias(true);

    builder.weights.remap_names(usual_name);
    builder.weights.skip(|name| ["pooler.", "cls.", "lm_head."].iter().any(|head| name.starts_with(head)));
    builder.weights.skip(|name| name.ends_with(".position_ids") || name.ends_with(".token_type_ids"));

    let words = MatrixSpec::single("embeddings.word_embeddings".into(), keys.vocab_size.get(), width);
    let embedding = builder.weights.matrix(words);
    let [positions, token_types] = [keys.max_position_embeddings, keys.type_vocab_size].map(Size::get);
    let tables = [("position", positions), ("token_type", token_types)].map(|(name, rows)| {
        builder.small_param(format!("embeddings.{name}_embeddings.weight"), &[rows, width], UniformInit::BIAS)
    });
    let embeddings = EncoderEmbeddings {
        table: builder.table(tables, |tables| tables.concat()),
        positions,
        token_types,
        padding_token: is_roberta.then_some(keys.pad_token_id.unwrap_or(1)),
        norm: norm(builder, "embeddings"),
    };
    if embeddings.max_context() == 0 {
        return Err(config.refuse("pad_token_id", "leaves none of the `max_position_embeddings` for the text"));
    }

    let names = AttentionNames {
        qkv: ["self.query", "self.key", "self.value"],
        output: "output.dense",
        ..AttentionNames::USUAL
    };
    let attention =
        AttentionSpec { names, qkv_bias: true, output_bias: true, ..AttentionSpec::plain(HeadsConfig::read(config)?) };
    let mut layers = Vec::new();
    for index in 0..(keys.num_hidden_layers.get() as usize).min(layer_limit) {
        builder.enter_layer(index);
        let layer = format!("encoder.layer.{index}");
        let mlp = FeedForwardSpec {
            up: linear(format!("{layer}.intermediate.dense"), intermediate_size, width),
            activation: Epilogue::Gelu,
            down: linear(format!("{layer}.output.dense"), width, intermediate_size),
        };
        layers.push(Block::single(EncoderLayer {
            attention: GroupedAttention::declare(
                builder,
                &format!("{layer}.attention"),
                width,
                None,
                attention.clone(),
            ),
            attention_norm: norm(builder, &format!("{layer}.attention.output")),
            mlp: mlp.declare(builder),
            output_norm: norm(builder, &format!("{layer}.output")),
        }));
        Decoder::check_size(builder)?;
    }

    let mut classifier = None;
    if is_cross_encoder(config)? {
        check_one_label(config)?;
        let [dense, output] =
            if is_roberta { ["classifier.dense", "classifier.out_proj"] } else { ["pooler.dense", "classifier"] };
        let [dense, output] = [(dense, width), (output, 1)]
            .map(|(module, rows)| builder.weights.matrix(linear(module.into(), rows, width).unquantised()));
        classifier = Some(Classifier { dense, output });
    }
    Ok(PoolingModel {
        family: if is_roberta { "XLM-RoBERTa" } else { "BERT" },
        max_context: embeddings.max_context(),
        vocab_size: keys.vocab_size.get(),
        hidden_size: width,
        embedding,
        layers,
        backbone: Backbone::Encoder(embeddings),
        pooler,
        classifier,
    })
}

fn check_one_label(config: &Config) -> Result<()> {
    let (key, labels) = match config.section("id2label")? {
        Some(labels) => ("id2label", labels.entries().count()),
        None => ("num_labels", config.or("num_labels", 2)?),
    };
    if labels == 1 { Ok(()) } else { Err(config.refuse(key, format!("gives {labels} labels, and a reranker has one"))) }
}

/// A model with a head has its encoder under a prefix, and the oldest have TensorFlow's names for a LayerNorm's tensors.
fn usual_name(name: &str) -> Option<String> {
    let name = ["bert.", "roberta."].iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name);
    Some(name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias"))
}
