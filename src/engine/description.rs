//! What a model is, from its config and headers.

use std::collections::BTreeMap;

use serde::Serialize;

use super::model::Model;
use crate::{checkpoint::Tensors, error::Result, program::Weight};

#[derive(Serialize)]
pub struct Description {
    pub family: String,
    pub path: String,
    /// The folder of the LoRA adapter, where the other fields describe its base.
    pub adapter: Option<String>,
    /// In the language model's matrices and tables.
    pub parameters: u64,
    /// Those that a token is multiplied by.
    pub active_parameters: u64,
    pub download_bytes: u64,
    pub missing_bytes: u64,
    /// The bytes of the matrices in each.
    pub formats: BTreeMap<&'static str, u64>,
    pub layers: usize,
    pub context: u32,
    pub capabilities: Vec<&'static str>,
    /// The model's own defaults.
    pub sampling: BTreeMap<&'static str, String>,
}

impl Model {
    /// In ollama's words.
    pub fn capabilities(&self) -> Vec<&'static str> {
        let all = [
            ("completion", self.embedder().is_err()),
            ("embedding", self.embedder().is_ok()),
            ("tools", self.tokenizer.takes_tools()),
            ("thinking", self.tokenizer.thinks()),
            ("vision", self.check_sees().is_ok()),
        ];
        all.into_iter().filter_map(|(name, has)| has.then_some(name)).collect()
    }

    pub fn describe(&self) -> Result<Description> {
        let tensors = Tensors::survey(&self.repository)?;
        let (program, weights) = self.program(&tensors)?;
        let count = |weight: &Weight| u64::from(weight.row_count()) * u64::from(weight.cols());
        let [dense, experts] =
            [&program.matrices, &program.experts].map(|all| all.iter().map(count).sum::<u64>());
        let embedding = Some(&program.embedding).filter(|table| table.name != program.head_weight().name);
        let tables = embedding.into_iter().chain(program.lookups.iter().map(|lookup| &lookup.table));
        let mut formats = BTreeMap::new();
        for matrix in weights.matrices.iter().chain(&weights.experts) {
            *formats.entry(matrix.format().name()).or_default() += matrix.tile(0..matrix.rows).stored_bytes();
        }
        let files = self.files(&tensors)?;
        let folder = self.repository.folder();
        let file = self.repository.gguf().map(|files| folder.join(&files.parts[0]));
        Ok(Description {
            family: self.config.require("model_type")?,
            path: file.as_deref().unwrap_or(folder).to_string_lossy().into(),
            adapter: self
                .adapter
                .as_ref()
                .map(|adapter| adapter.repository.folder().to_string_lossy().into()),
            parameters: dense + experts + tables.map(count).sum::<u64>(),
            active_parameters: dense + (experts as f64 * program.expert_share()) as u64,
            download_bytes: files.values().sum(),
            missing_bytes: files.iter().filter(|(path, _)| !path.is_file()).map(|(_, bytes)| bytes).sum(),
            formats,
            layers: program.layers(),
            context: self.context,
            capabilities: self.capabilities(),
            sampling: self
                .sampling
                .named()
                .into_iter()
                .filter_map(|(name, value)| Some((name, value?)))
                .collect(),
        })
    }
}
