//! Fuzzes the readers of `config.json`, of a safetensors header and of the index of shards.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use pollster::block_on;
use serde_json::{Map, Value, json};

use super::{Input, kind_of_error};
use crate::{Checkpoint, EngineOptions, inspect};

const SHARD: &str = "model-00001-of-00001.safetensors";

/// The file's length, which is sparse, is held below this.
const MAX_DATA_BYTES: u64 = 1 << 33;

const DICTIONARY: &str = r#"{ } [ ] , : " \u0000 \ud800 ../ NaN Infinity null F32 F16 BF16 F8_E4M3 U8 I64 F4 BOOL
    "__metadata__":{}, "shape":[], "data_offsets":[0,0], "text_config":{}, "head_dim":0, "sliding_window":1,
    "rope_scaling":{"rope_type":"yarn","factor":4}, "quantization_config":{"quant_method":"fp8"}, "layer_types":[],
    "tie_word_embeddings":true, "num_nextn_predict_layers":1, weight_scale lm_head llama3 yarn default"#;

/// The parts of an input are the config, the safetensors header, the number of bytes after the header, and the index.
fn seed(fixture: &Path) -> Option<Input> {
    let weights = fs::read(fixture.join("model.safetensors")).ok()?;
    let (length, rest) = weights.split_first_chunk::<8>()?;
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    let tensors: Map<String, Value> = serde_json::from_slice(header).unwrap();
    let names = tensors.keys().filter(|name| *name != "__metadata__");
    let index = json!({"weight_map": Map::from_iter(names.map(|name| (name.clone(), SHARD.into())))});
    let config = fs::read(fixture.join("config.json")).unwrap();
    Some(vec![config, header.into(), data.len().to_string().into(), index.to_string().into()])
}

fn write_checkpoint(folder: &Path, input: &Input) {
    let [config, header, data_bytes, index] = &input[..] else { unreachable!("an input has four parts") };
    fs::write(folder.join("config.json"), config).unwrap();
    fs::write(folder.join("model.safetensors.index.json"), index).unwrap();
    let mut shard = File::create(folder.join(SHARD)).unwrap();
    shard.write_all(&[&(header.len() as u64).to_le_bytes()[..], header].concat()).unwrap();
    let data_bytes = String::from_utf8_lossy(data_bytes).parse().unwrap_or(0).min(MAX_DATA_BYTES);
    shard.set_len(8 + header.len() as u64 + data_bytes).unwrap();
}

#[test]
fn fuzz_config_and_safetensors_headers() {
    let fixtures = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures")).unwrap();
    let mut fixtures: Vec<_> = fixtures.map(|entry| entry.unwrap().path()).collect();
    fixtures.sort();
    let seeds = fixtures.iter().filter_map(|fixture| seed(fixture)).collect();
    let folder = tempfile::tempdir().unwrap();
    let dictionary: Vec<&str> = DICTIONARY.split_whitespace().collect();

    super::run("checkpoint", seeds, &dictionary, |input| {
        write_checkpoint(folder.path(), input);
        let checkpoint = block_on(Checkpoint::open(folder.path())).unwrap();
        match block_on(inspect(&checkpoint, &EngineOptions::default())) {
            Ok(inspection) => {
                assert!(inspection.layers > 0 && inspection.parameters > 0 && inspection.max_context > 0);
                format!("{} with 2^{} parameters", inspection.family, inspection.parameters.ilog2())
            }
            Err(error) => {
                assert!(!error.to_string().contains(char::is_control), "{error:?}");
                kind_of_error(&error)
            }
        }
    });
}
