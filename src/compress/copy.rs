//! Finds a model's compressed copy, or writes what is missing of it.

use std::path::{Path, PathBuf};

use super::{
    compression::Compression,
    folder::{Folder, Inputs},
    kept::copies_folder,
    origin,
    recipe::{self, Recipe},
    shard::{self, Shard},
    work::{self, Watcher},
};
use crate::{
    checkpoint::{Config, Tensors, hub::create_parent},
    error::{Error, Result},
    size::MIB,
};

/// Which weights to quantize, and where to keep them.
pub struct Compressor {
    pub compression: Option<Compression>,
    pub head: bool,
    pub shard_dir: Option<PathBuf>,
    pub watcher: Watcher,
}

impl Compressor {
    /// Refuses what the config alone rules out, before any download.
    pub fn check(&self, config: &Config) -> Result<()> {
        if config.is_gguf && (self.compression.is_some() || self.head) {
            return Err(Error::InvalidInput(
                "a GGUF file runs as it is, and cannot be compressed; choose a smaller quantization of it"
                    .into(),
            ));
        }
        if self.compression.is_some() && config.section("quantization_config")?.is_some() {
            return Err(recipe::already_quantized());
        }
        Ok(())
    }

    /// The tensors to run in place of the `source` in `folder`, compressed now if they are not yet.
    pub fn apply(&self, folder: &Path, config: &Config, source: Tensors) -> Result<Tensors> {
        let Some(copy) = self.plan(folder, config, &source)? else { return Ok(source) };
        if !copy.is_finished()? {
            copy.write(folder, &self.watcher)?;
        }
        copy.open(source)
    }

    /// Refuses a folder that holds anything but an interrupted copy.
    pub fn check_destination(path: &Path) -> Result<()> {
        if path.is_file() {
            return Err(Error::InvalidInput(format!("{} is a file; name a new folder", path.display())));
        }
        if path.exists() && Folder::read(path)?.source().is_none() && !Folder::is_vacant(path)? {
            return Err(Error::InvalidInput(format!("{} is not empty; name a new folder", path.display())));
        }
        Ok(())
    }

    /// Writes a checkpoint that no longer depends on its `source`.
    pub fn write_alone(&self, folder: &Path, config: &Config, source: &Tensors, path: &Path) -> Result<()> {
        let compressor = Self { shard_dir: Some(path.to_owned()), watcher: self.watcher.clone(), ..*self };
        let copy = compressor.plan(folder, config, source)?.ok_or_else(recipe::already_quantized)?;
        let copy = CompressedCopy { path: path.to_owned(), ..copy };
        if !Folder::read(path)?.could_resume(&copy.inputs) {
            return Err(Error::InvalidInput(format!(
                "{} holds a copy of another model; name a new folder",
                path.display()
            )));
        }
        copy.write(folder, &self.watcher)?;
        Folder::disown(path)
    }

    /// What `apply` gives, if it has nothing left to write.
    pub fn finished(&self, folder: &Path, config: &Config, source: Tensors) -> Result<Option<Tensors>> {
        if source.headers_only && (self.compression.is_some() || self.head) {
            return Ok(None);
        }
        let Some(copy) = self.plan(folder, config, &source)? else { return Ok(Some(source)) };
        copy.is_finished()?.then(|| copy.open(source)).transpose()
    }

    fn plan(&self, folder: &Path, config: &Config, source: &Tensors) -> Result<Option<CompressedCopy>> {
        let recipe = match self.compression {
            Some(compression) => Some(Recipe::whole(config, source, compression, self.head)?),
            None if self.head => Recipe::head_only(config, source)?,
            None => None,
        };
        let Some(recipe) = recipe else { return Ok(None) };
        let root = copies_folder(self.shard_dir.as_deref()).ok_or_else(|| {
            Error::InvalidInput(
                "there is no cache folder to keep a compressed copy in; give --shard-dir".into(),
            )
        })?;

        let small_files = if recipe.config.is_some() { origin::small_files(folder)? } else { Vec::new() };
        let own_config = work::json_bytes(&config.fields.clone().into());
        let digests = small_files
            .iter()
            .map(|(name, bytes)| (name.as_str(), bytes))
            .chain([("config.json", &own_config)]);
        let inputs = Inputs {
            weights: origin::stamps(folder, source)?,
            small_files: digests.map(|(name, bytes)| (name.to_owned(), origin::digest(bytes))).collect(),
        };
        let path = root.join(origin::copy_name(folder, &recipe.kind)?);
        Ok(Some(CompressedCopy { path, recipe, inputs, small_files }))
    }
}

struct CompressedCopy {
    path: PathBuf,
    recipe: Recipe,
    inputs: Inputs,
    small_files: Vec<(String, Vec<u8>)>,
}

impl CompressedCopy {
    fn is_finished(&self) -> Result<bool> {
        Ok(Folder::read(&self.path)?.is_finished(&self.inputs))
    }

    fn open(&self, mut source: Tensors) -> Result<Tensors> {
        let tensors = Tensors::open(&self.path)?;
        if self.recipe.config.is_some() {
            return Ok(tensors);
        }
        source.overlay(tensors);
        Ok(source)
    }

    fn write(&self, source: &Path, watcher: &Watcher) -> Result<()> {
        let mut folder = Folder::lock(&self.path, watcher)?;
        // Whoever held the lock may have done the work.
        if folder.is_finished(&self.inputs) {
            return Ok(());
        }
        let shards = &self.recipe.shards;
        let index = shard::index(shards);
        let config = self.recipe.config.as_ref().map(work::json_bytes);
        let index = work::json_bytes(&index);
        // The index comes last, since it makes the folder a model to any other reader.
        let small_files: Vec<_> = (self.small_files.iter().map(|(name, bytes)| (name.as_str(), bytes)))
            .chain(config.iter().map(|bytes| ("config.json", bytes)))
            .chain([(shard::INDEX, &index)])
            .collect();
        let shard_names = shards.iter().map(|shard| shard.file_name.as_str());
        let names: Vec<_> = shard_names.chain(small_files.iter().map(|(name, _)| *name)).collect();
        folder.begin(source, self.inputs.clone(), origin::digest(&index), &names)?;

        let missing: Vec<_> = shards.iter().filter(|shard| !folder.has(&shard.file_name)).collect();
        let small_bytes: u64 = small_files.iter().map(|(_, bytes)| bytes.len() as u64).sum();
        let needed_bytes = missing.iter().copied().map(Shard::file_bytes).sum::<u64>() + small_bytes + MIB;
        work::check_space(
            &self.path,
            needed_bytes,
            "make room, or choose another disk with --shard-dir or -o",
        )?;
        match shards.len() - missing.len() {
            0 => tracing::info!("compressing once, into {}", self.path.display()),
            done => {
                tracing::info!("resuming after {done} of {} shards, in {}", shards.len(), self.path.display())
            }
        }
        let source_bytes =
            missing.iter().flat_map(|shard| &shard.weights).map(|one| one.source.span.bytes).sum();
        let work = watcher.begin("compressing", source_bytes);
        for shard in missing {
            let mut out = shard.create(&self.path)?;
            shard.weights.iter().try_for_each(|weight| weight.write(&mut out, &work))?;
            out.finish()?;
            folder.record(&shard.file_name)?;
        }
        for (name, bytes) in small_files {
            let path = self.path.join(name);
            create_parent(&path)?;
            work::write_new(&path, bytes)?;
            folder.record(name)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn four_bit(root: &Path) -> Compressor {
        Compressor {
            compression: Some(Compression::FourBit),
            head: false,
            shard_dir: Some(root.to_owned()),
            watcher: Watcher::default(),
        }
    }

    #[test]
    fn a_copy_follows_the_named_templates() {
        let [model, root] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        for name in ["config.json", "model.safetensors"] {
            let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/fixtures/qwen3");
            fs::copy(fixture.join(name), model.path().join(name)).unwrap();
        }
        let config = Config::read(&model.path().join("config.json")).unwrap();
        let name = "additional_chat_templates/tool_use.jinja";
        let copied = || {
            four_bit(root.path()).apply(model.path(), &config, Tensors::open(model.path()).unwrap()).unwrap();
            let copy = root.path().read_dir().unwrap().next().unwrap().unwrap().path();
            fs::read_to_string(copy.join(name)).ok()
        };
        let template = model.path().join(name);
        create_parent(&template).unwrap();
        for text in ["first", "second"] {
            fs::write(&template, text).unwrap();
            assert_eq!(copied().as_deref(), Some(text));
        }
        fs::remove_file(template).unwrap();
        assert_eq!(copied(), None);
    }

    #[test]
    fn looking_for_a_finished_copy_writes_nothing() {
        let model = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/fixtures/qwen3");
        let config = Config::read(&model.join("config.json")).unwrap();
        let source = Tensors::open(&model).unwrap();
        let root = tempfile::tempdir().unwrap();
        let compressor = four_bit(root.path());
        let look = || compressor.finished(&model, &config, source.clone()).unwrap();
        assert!(look().is_none() && root.path().read_dir().unwrap().next().is_none());
        compressor.apply(&model, &config, source.clone()).unwrap();
        assert!(look().unwrap().find("model.layers.0.mlp.up_proj.weight.absmax").is_some());
    }
}
