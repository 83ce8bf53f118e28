//! Saves a model as a quantised checkpoint.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::atomic::AtomicFolder;
use crate::config::CONFIG_FILE;
use crate::error::{Error, Result};
use crate::weights::calibration::Calibration;
use crate::weights::checkpoint::{Checkpoint, Progress, TEXT_FILES};
use crate::weights::export::shards::ShardWriter;
use crate::weights::export::tensor_list::{TensorSource, byte_count, output_tensors};
use crate::weights::load::layout::Layout;
use crate::weights::load::reader::MatrixReader;
use crate::weights::load::stored::packed_tensors;
use crate::weights::schemes::modelopt::DESCRIPTION_FILE;
use crate::weights::schemes::quant::Quant;
use crate::weights::schemes::scheme::require_finite;
use crate::weights::spec::manifest::Manifest;

/// Writes a folder that loads to the same bytes on the GPU as `checkpoint` does with `layout`, but for the
/// matrices whose inputs `calibration` has measured.
///
/// `out` must be absent or an empty folder. It becomes a checkpoint only once every file is whole.
pub async fn write_quantised(
    checkpoint: &Checkpoint,
    manifest: &Manifest,
    layout: &Layout,
    calibration: &Calibration,
    out: &Path,
    shard_bytes: u64,
    progress: &mut dyn FnMut(Progress),
) -> Result<()> {
    if layout.quant() == Quant::None {
        return Err(Error::request("the format to write must be q8 or q4"));
    }
    let folder = AtomicFolder::create(out)?;
    let write = |name: &str, bytes: &[u8]| {
        let path = folder.path().join(name);
        let created = path.parent().map_or(Ok(()), fs::create_dir_all);
        created.and_then(|()| fs::write(&path, bytes)).map_err(Error::io(out.join(name)))
    };

    let mut config = checkpoint.config().await?;
    layout.quant().record(&mut config);
    write(CONFIG_FILE, format!("{:#}\n", Value::from(config)).as_bytes())?;
    for name in TEXT_FILES.into_iter().filter(|&name| name != DESCRIPTION_FILE) {
        if let Some(bytes) = checkpoint.file(name).await? {
            write(name, &bytes)?;
        }
    }
    write_weights(checkpoint, manifest, layout, calibration, &folder.path(), shard_bytes, progress).await?;
    folder.commit(CONFIG_FILE)
}

/// Writes the quantised matrices, and then every other tensor as it is stored.
async fn write_weights(
    checkpoint: &Checkpoint,
    manifest: &Manifest,
    layout: &Layout,
    calibration: &Calibration,
    folder: &Path,
    shard_bytes: u64,
    progress: &mut dyn FnMut(Progress),
) -> Result<()> {
    let stored = layout.stored()?;
    let (tensors, sources): (Vec<_>, Vec<_>) = output_tensors(manifest, layout)?.into_iter().unzip();

    let (mut done, total) = (0, tensors.iter().map(byte_count).sum());
    let mut writer = ShardWriter::create(folder, tensors, shard_bytes)?;
    let mut append = |name: &str, bytes: &[u8]| {
        writer.append(name, bytes)?;
        done += bytes.len() as u64;
        progress(Progress { what: "quantising", done, total });
        Ok::<_, Error>(())
    };
    for (index, spec) in manifest.matrices.iter().enumerate() {
        for (number, module) in spec.modules.iter().enumerate() {
            let Some(format) = layout.packed_format(index, number) else { continue };
            let tensors = packed_tensors(module, spec.columns, format);
            for (expert, expert_rows) in spec.experts_of(number) {
                let mut reader = MatrixReader::new(checkpoint, stored, index, spec, format).await?;
                if let Some(importance) = calibration.importance(spec, expert) {
                    reader.calibrate(importance);
                }
                for rows in reader.chunks(expert_rows) {
                    let chunk = reader.module_rows(number, rows).await?;
                    tensors.iter().zip(chunk.planes()).try_for_each(|((name, ..), bytes)| append(name, bytes))?;
                }
            }
        }
    }
    for source in &sources {
        let TensorSource::Copied(tensor) = source else { continue };
        let bytes = checkpoint.read(tensor, 0..tensor.byte_count()).await?;
        require_finite(tensor, &bytes)?;
        append(&tensor.name, &bytes)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use pollster::block_on;
    use safetensors::{Dtype, SafeTensors};

    use super::*;
    use crate::weights::container::index::{SHARD_LIST_FILE, WEIGHTS_FILE};
    use crate::weights::testing::message;
    use crate::weights::tests::{Model, layout, manifest, matrix_bytes};

    fn export(model: &Model, quant: Quant, out: &Path, shard_bytes: u64) -> Result<Checkpoint> {
        let (_folder, checkpoint) = model.save();
        block_on(write_quantised(
            &checkpoint,
            &manifest(),
            &layout(&checkpoint, quant)?,
            &Calibration::default(),
            out,
            shard_bytes,
            &mut |_| (),
        ))?;
        block_on(Checkpoint::open(out))
    }

    #[test]
    fn loads_to_the_same_bytes_as_quantising_at_load() {
        let model = Model::new(Dtype::BF16);
        let (folder, original) = model.save();
        for (quant, other, shard_bytes) in [(Quant::Q4, Quant::Q8, 2000), (Quant::Q8, Quant::Q4, u64::MAX)] {
            let out = folder.path().join(format!("new/{quant}/"));
            let saved = export(&model, quant, &out, shard_bytes).unwrap();
            for asked in [Quant::None, quant] {
                assert_eq!(matrix_bytes(&saved, asked).unwrap(), matrix_bytes(&original, quant).unwrap());
            }
            assert!(message(layout(&saved, other)).contains(&format!("already quantised to {quant}")));
            assert_eq!(out.join(SHARD_LIST_FILE).exists(), shard_bytes == 2000);
            assert_eq!(block_on(saved.file("tokenizer.json")).unwrap().unwrap(), b"{}");
            assert_eq!(block_on(saved.config()).unwrap().size("vocab_size").unwrap(), 50);

            let layout = layout(&saved, quant).unwrap();
            let stored = layout.stored().unwrap();
            for kept in [&stored.tensors[0], stored.matrices[1].modules[1].bias.as_ref().unwrap()] {
                assert_eq!(block_on(kept.values(&saved)).unwrap(), model.0[&kept.tensor.name].2);
            }
        }
        let bytes = fs::read(folder.path().join("new/q8").join(WEIGHTS_FILE)).unwrap();
        assert_eq!(SafeTensors::deserialize(&bytes).unwrap().tensor("k.codes").unwrap().shape(), [5, 96]);
    }

    #[test]
    fn takes_an_empty_folder_and_nothing_else_that_exists() {
        let (model, folder) = (Model::new(Dtype::F32), tempfile::tempdir().unwrap());
        let (out, notes) = (folder.path().join("out"), folder.path().join("out/notes.txt"));
        fs::create_dir(&out).unwrap();
        fs::write(&notes, "mine").unwrap();
        for taken in [&out, &notes] {
            assert!(message(export(&model, Quant::Q8, taken, 1)).contains("already exists"));
        }
        assert_eq!(fs::read(&notes).unwrap(), b"mine");
        fs::remove_file(&notes).unwrap();
        assert!(message(export(&model, Quant::None, &out, 1)).contains("must be q8 or q4"));
        assert_eq!(layout(&export(&model, Quant::Q8, &out, 1).unwrap(), Quant::None).unwrap().quant(), Quant::Q8);
    }

    #[test]
    fn a_failure_leaves_nothing_behind() {
        let (mut model, folder) = (Model::new(Dtype::F32), tempfile::tempdir().unwrap());
        model.tensor("up.bias").2[0] = f32::INFINITY;
        assert!(message(export(&model, Quant::Q4, &folder.path().join("out"), 2000)).contains("`up.bias` holds"));
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}
