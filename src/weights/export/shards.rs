//! Writes safetensors files whose tensors arrive in chunks and in any order.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::error::{Error, Result};
use crate::weights::container::index::{SHARD_LIST_FILE, WEIGHTS_FILE};
use crate::weights::export::tensor_list::{Declaration, byte_count, header};

pub struct ShardWriter {
    files: Vec<PathBuf>,
    /// For each tensor, this has the index of its file and the offset at which its next bytes go.
    cursors: BTreeMap<String, (usize, u64)>,
}

impl ShardWriter {
    /// Writes the headers, and the list if there are several files. Only a file of one tensor holds more than
    /// `shard_bytes` of data.
    pub fn create(folder: &Path, tensors: Vec<Declaration>, shard_bytes: u64) -> Result<Self> {
        let total_bytes: u64 = tensors.iter().map(byte_count).sum();
        let shards = split(tensors, shard_bytes);
        let count = shards.len();
        let mut writer = Self { files: Vec::new(), cursors: BTreeMap::new() };
        let mut weight_map = BTreeMap::new();
        for (index, mut shard) in shards.into_iter().enumerate() {
            let file = match count {
                1 => WEIGHTS_FILE.into(),
                _ => format!("model-{:05}-of-{count:05}.safetensors", index + 1),
            };
            // With the widest types first, every tensor is aligned.
            shard.sort_by_key(|(_, dtype, _)| std::cmp::Reverse(dtype.bytes_of(1)));
            let header = header(&shard);
            let mut offset = header.len() as u64;
            for tensor in &shard {
                if writer.cursors.insert(tensor.0.clone(), (index, offset)).is_some() {
                    return Err(Error::Checkpoint(format!("the model lists the tensor `{}` twice", tensor.0)));
                }
                weight_map.insert(tensor.0.clone(), file.clone());
                offset += byte_count(tensor);
            }
            let path = folder.join(file);
            fs::write(&path, header).map_err(Error::io(&path))?;
            writer.files.push(path);
        }
        if count > 1 {
            let list = json!({ "metadata": { "total_size": total_bytes }, "weight_map": weight_map });
            let path = folder.join(SHARD_LIST_FILE);
            fs::write(&path, format!("{list:#}\n")).map_err(Error::io(&path))?;
        }
        Ok(writer)
    }

    /// Adds `bytes` to what has been written of the tensor `name`.
    pub fn append(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        let (file, offset) = self.cursors.get_mut(name).expect("the tensor was declared");
        let path = &self.files[*file];
        let write = |mut file: File| file.seek(SeekFrom::Start(*offset)).and_then(|_| file.write_all(bytes));
        File::options().write(true).open(path).and_then(write).map_err(Error::io(path))?;
        *offset += bytes.len() as u64;
        Ok(())
    }
}

fn split(tensors: Vec<Declaration>, shard_bytes: u64) -> Vec<Vec<Declaration>> {
    let (mut shards, mut filled) = (Vec::<Vec<Declaration>>::new(), 0);
    for tensor in tensors {
        let bytes = byte_count(&tensor);
        filled += bytes;
        match shards.last_mut() {
            Some(shard) if filled <= shard_bytes => shard.push(tensor),
            _ => {
                shards.push(vec![tensor]);
                filled = bytes;
            }
        }
    }
    shards
}
