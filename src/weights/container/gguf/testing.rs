//! Writes GGUF files for tests.

use serde_json::{Value, json};

use super::header::MAGIC;

const ALIGNMENT: usize = 32;

/// A GGUF file that is being put together.
#[derive(Clone, Debug, Default)]
pub struct GgufWriter {
    keys: serde_json::Map<String, Value>,
    /// Each tensor has its name, its shape with the rows first, the number of its type, and its bytes.
    pub tensors: Vec<(String, Vec<u64>, u32, Vec<u8>)>,
}

impl GgufWriter {
    /// Starts a Llama of one layer, with a width of 8, whose weights are all 0.
    pub fn llama() -> Self {
        let mut file = Self::default().with(json!({
            "general.architecture": "llama",
            "llama.block_count": 1,
            "llama.context_length": 512,
            "llama.embedding_length": 8,
            "llama.feed_forward_length": 8,
            "llama.attention.head_count": 2,
            "llama.attention.layer_norm_rms_epsilon": 1e-5,
        }));
        let in_layer =
            ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down", "attn_norm", "ffn_norm"];
        for name in
            in_layer.map(|name| format!("blk.0.{name}")).into_iter().chain(["token_embd".into(), "output_norm".into()])
        {
            let shape: &[u64] = if name.ends_with("norm") { &[8] } else { &[8, 8] };
            file = file.floats(&format!("{name}.weight"), shape, &vec![0.0; shape.iter().product::<u64>() as usize]);
        }
        file
    }

    /// Sets the keys of a JSON object. Whole numbers become I32, and other numbers F32.
    pub fn with(mut self, keys: Value) -> Self {
        self.keys.extend(keys.as_object().unwrap().clone());
        self
    }

    pub fn floats(self, name: &str, shape: &[u64], values: &[f32]) -> Self {
        self.tensor(name, shape, 0, bytemuck::pod_collect_to_vec(values))
    }

    pub fn tensor(mut self, name: &str, shape: &[u64], type_number: u32, bytes: Vec<u8>) -> Self {
        self.tensors.push((name.into(), shape.into(), type_number, bytes));
        self
    }

    /// Returns the bytes of two parts, of which the first has the keys.
    pub fn split(mut self) -> [Vec<u8>; 2] {
        let count = self.tensors.len();
        let second = Self { tensors: self.tensors.split_off(count / 2), ..Self::default() };
        let part = |file: Self, number: u32| {
            file.with(json!({"split.no": number, "split.count": 2, "split.tensors.count": count}))
        };
        [part(self, 0).bytes(), part(second, 1).bytes()]
    }

    pub fn header(&self) -> Vec<u8> {
        let mut bytes = [&MAGIC[..], &3_u32.to_le_bytes()].concat();
        bytes.extend([self.tensors.len(), self.keys.len()].into_iter().flat_map(|count| (count as u64).to_le_bytes()));
        for (key, value) in &self.keys {
            let (type_number, encoded) = encode(value);
            bytes.extend([string(key), type_number.to_le_bytes().into(), encoded].concat());
        }
        let mut offset = 0;
        for (name, shape, type_number, data) in &self.tensors {
            bytes.extend(string(name));
            bytes.extend((shape.len() as u32).to_le_bytes());
            bytes.extend(shape.iter().rev().flat_map(|size| size.to_le_bytes()));
            bytes.extend(type_number.to_le_bytes());
            bytes.extend((offset as u64).to_le_bytes());
            offset += data.len().next_multiple_of(ALIGNMENT);
        }
        bytes
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut bytes = self.header();
        for (.., data) in &self.tensors {
            bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
            bytes.extend(data);
        }
        bytes
    }
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn encode(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::String(text) => (8, string(text)),
        Value::Array(values) => {
            let (types, entries): (Vec<u32>, Vec<Vec<u8>>) = values.iter().map(encode).unzip();
            let start = [&types.first().unwrap_or(&8).to_le_bytes()[..], &(values.len() as u64).to_le_bytes()].concat();
            (9, [start, entries.concat()].concat())
        }
        number => match number.as_i64() {
            Some(whole) => (5, (whole as i32).to_le_bytes().into()),
            None => (6, (number.as_f64().unwrap() as f32).to_le_bytes().into()),
        },
    }
}
