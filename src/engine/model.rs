//! All that is known of a model before its weights are downloaded or a GPU is opened.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use super::{
    embedding::Embedder,
    identity::Identity,
    options::Options,
    sources::{self, Sources},
};
use crate::{
    backend::Device,
    checkpoint::{
        Config, Source, Tensors,
        gguf::Companions,
        hub::{LocalModel, Repository},
    },
    compress::{Compression, Compressor},
    error::{Error, Result},
    model::{self, Adapter, Weights},
    plan::{Machine, Planner, Settings},
    program::Program,
    quant::Format,
    sampling::Sampling,
    scheduler::expected_length,
    text::{Grammars, Tokenizer},
    vision::Vision,
};

pub struct Model {
    pub repository: Repository,
    pub(super) adapter: Option<Adapter>,
    pub(super) companions: Companions,
    pub config: Config,
    pub tokenizer: Tokenizer,
    pub sampling: Sampling,
    pub end_tokens: Vec<u32>,
    /// More of them, for a chat answer.
    pub turn_end_tokens: Vec<u32>,
    /// The most tokens of a prompt and its answer.
    pub context: u32,
    pub(super) context_remedy: &'static str,
    pub(super) text_only: bool,
    /// Found when an engine loads the model.
    pub(super) vision: Option<Arc<Vision>>,
    /// Likewise.
    pub identity: Identity,
    compressor: Compressor,
    /// Made for the first request with a schema.
    pub(super) grammars: OnceLock<Result<Grammars, String>>,
    embedder: Result<Embedder, String>,
}

impl Model {
    pub fn locate(name: &str, options: &Options) -> Result<Self> {
        options.check()?;
        let (repository, adapter) = sources::locate(name, options)?;
        let mut sources = Sources::read(&repository, options)?;
        let most = model::program(&sources.config, &|_| false)?.max_context;
        let compressor = options.compressor();
        compressor.check(&sources.config)?;
        let (context, context_remedy) = match options.context {
            Some(context) if context > most => {
                let problem =
                    format!("a context of {context} is beyond this model's {most} tokens; lower --context");
                return Err(Error::InvalidInput(problem));
            }
            Some(context) if context < most => (context, "shorten the prompt or raise --context"),
            _ => (most, "that is the model's limit, so shorten the prompt"),
        };
        // A fine-tune may have its own template, or more tokens.
        let own_tokenizer = adapter.as_ref().and_then(Adapter::tokenizer_folder);
        let tokenizer = own_tokenizer.map_or_else(
            || sources.take_tokenizer(&repository),
            |folder| Tokenizer::open_for(folder, repository.folder()),
        )?;
        let Sources { mut config, generation, companions, .. } = sources;
        // A model whose embeddings cannot be made may still answer.
        let embedder = match Embedder::read(repository.folder(), &config, &generation) {
            Ok(embedder) => embedder.ok_or("this model has no pooling config, so it makes no embeddings; use one such as Qwen3-Embedding".into()),
            Err(error) => Err(error.to_string().replace(&*repository.folder().to_string_lossy(), "")),
        };
        if embedder.is_ok() {
            // Such a checkpoint may have no head.
            config.fields.insert("tie_word_embeddings".into(), true.into());
        }
        let mut end_tokens = generation.token_ids("eos_token_id")?;
        // A fine-tune's configs often name only its base model's.
        end_tokens.extend(tokenizer.end_token());
        for config in [Some(&config), config.section("text_config")?.as_ref()].into_iter().flatten() {
            end_tokens.extend(config.token_ids("eos_token_id")?);
        }
        let sampling = Sampling::from_config(&generation)?;
        Ok(Self {
            repository,
            adapter,
            companions,
            config,
            turn_end_tokens: tokenizer.turn_end_tokens(),
            tokenizer,
            sampling,
            end_tokens,
            context,
            context_remedy,
            text_only: options.text_only,
            vision: None,
            identity: Identity::default(),
            compressor,
            grammars: OnceLock::new(),
            embedder,
        })
    }

    /// An engine must have loaded it.
    pub fn as_local(&self, name: String, address: String) -> LocalModel {
        let (bytes, modified) = self.identity.size_and_time();
        LocalModel {
            name,
            address,
            bytes,
            modified,
            is_gguf: self.config.is_gguf,
            context: Some(self.context),
        }
    }

    pub fn embedder(&self) -> Result<Embedder> {
        self.embedder.clone().map_err(Error::Unsupported)
    }

    /// The tensors to run, compressed first if the options ask for it.
    pub fn download(&self) -> Result<Tensors> {
        self.compressor.apply(self.repository.folder(), &self.config, self.download_source()?)
    }

    /// Gives the bytes of the weights before and after.
    pub fn compress_into(&self, folder: &Path) -> Result<[u64; 2]> {
        if self.adapter.is_some() {
            return Err(Error::InvalidInput(
                "an adapter cannot be compressed; compress its base, and run that with --lora".into(),
            ));
        }
        Compressor::check_destination(folder)?;
        let source = self.download_source()?;
        self.compressor.write_alone(self.repository.folder(), &self.config, &source, folder)?;
        Ok([source, Tensors::open(folder)?].map(|tensors| tensors.files().values().sum()))
    }

    /// The length of each file of weights that a run needs, downloaded or not.
    pub fn files(&self, source: &Tensors) -> Result<BTreeMap<PathBuf, u64>> {
        let mut files = source.files();
        for companion in self.companions.files() {
            if let (_, Source::File { path, bytes, .. }) = self.repository.open(&companion)? {
                files.insert(path, bytes);
            }
        }
        Ok(files)
    }

    fn download_source(&self) -> Result<Tensors> {
        self.repository.download_weights()?;
        self.repository.download_files(&self.companions.files())?;
        if self.config.is_gguf {
            Tensors::survey(&self.repository)
        } else {
            Tensors::open(self.repository.folder())
        }
    }

    /// What `download` would make of the model's own tensors, or `None` if it would have to compress.
    pub fn already_compressed(&self, source: &Tensors) -> Result<Option<Tensors>> {
        self.compressor.finished(self.repository.folder(), &self.config, source.clone())
    }

    /// The weights at the sizes that compression will give them. They cannot be read.
    pub fn as_if_compressed(&self, planner: &Planner, options: &Options) -> Weights {
        let mut weights = Weights::clone(&planner.weights);
        let (head, layers) = weights.matrices.split_last_mut().expect("a program ends with its head");
        let is_int8 = options.compression == Some(Compression::EightBit)
            || layers.iter().any(|matrix| matrix.format() == Format::Int8);
        let all = layers
            .iter_mut()
            .zip(&planner.program.matrices)
            .chain(weights.experts.iter_mut().zip(&planner.program.experts));
        let layers = all.filter(|(_, weight)| !weight.is_sensitive && options.compression.is_some());
        let chosen = layers.map(|(matrix, _)| matrix).chain(options.compress_head.then_some(head));
        chosen.for_each(|matrix| matrix.pretend_quantized(is_int8));
        weights.count_bytes();
        weights
    }

    pub(super) fn program(&self, tensors: &Tensors) -> Result<(Program, Weights)> {
        let mut tensors = Cow::Borrowed(tensors);
        let program = match &self.adapter {
            Some(adapter) => adapter.apply(&self.config, tensors.to_mut(), self.check_sees().is_ok())?,
            None => model::program_for(&self.config, &tensors)
                .inspect(|program| model::warn_of_unread(program, &tensors))?,
        };
        let weights = Weights::find(&program, &tensors)?;
        Ok((program, weights))
    }

    pub fn planner(&self, tensors: &Tensors, device: &dyn Device, options: &Options) -> Result<Planner> {
        self.planner_for(tensors, device.traits().is_cpu, options, |settings| {
            Machine::survey(device, settings)
        })
    }

    pub fn planner_for(
        &self,
        tensors: &Tensors,
        is_cpu: bool,
        options: &Options,
        machine: impl FnOnce(&Settings) -> Machine,
    ) -> Result<Planner> {
        let (program, weights) = self.program(tensors)?;
        let mut settings = options.settings();
        if is_cpu
            && (settings.vram_bytes.take().is_some()
                | settings.upload.take().is_some()
                | settings.link_limit.take().is_some()
                | settings.cpu_share.take().is_some_and(|share| share < 1.0))
        {
            tracing::warn!(
                "--vram, --upload, --link-limit and --cpu-share mean nothing to the CPU alone; --ram caps the weights that it keeps"
            );
        }
        let machine = machine(&settings);
        Ok(Planner::new(program, weights, settings, machine))
    }

    pub fn tokens_to_expect(&self, prompt_tokens: usize, max_tokens: usize) -> u32 {
        self.context.min(expected_length(prompt_tokens, max_tokens))
    }
}
